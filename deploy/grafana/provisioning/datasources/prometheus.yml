apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    basicAuth: true
    basicAuthUser: observer
    secureJsonData:
      basicAuthPassword: $OBSERVER_READ_TOKEN
    jsonData:
      timeInterval: 15s
