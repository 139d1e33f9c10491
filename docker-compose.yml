# deploy/up.sh makes the secrets in .env and starts all of this. docs/monitoring.md has the details.
name: observer

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging:
    driver: local

services:
  observer:
    <<: *service
    build: .
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    stop_grace_period: 30s
    environment:
      OBSERVER_DATABASE_URL: postgresql://observer@postgres/observer
      # Apart from the URL, so that it needs no escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:?run deploy/up.sh}
      OBSERVER_TOKEN: ${OBSERVER_TOKEN:?run deploy/up.sh}
      OBSERVER_WRITE_TOKEN: ${OBSERVER_WRITE_TOKEN:?run deploy/up.sh}
      OBSERVER_READ_TOKEN: ${OBSERVER_READ_TOKEN:?run deploy/up.sh}
      OBSERVER_ROOT_PATH: ${OBSERVER_ROOT_PATH:-}
      OBSERVER_STALL_AFTER_S: ${OBSERVER_STALL_AFTER_S:-}
      OBSERVER_METRICS_NAMES: ${OBSERVER_METRICS_NAMES:-}
      OBSERVER_METRICS_GRACE_S: ${OBSERVER_METRICS_GRACE_S:-}
      OBSERVER_METRICS_MAX_SERIES: ${OBSERVER_METRICS_MAX_SERIES:-}
      OBSERVER_METRICS_REFRESH_S: ${OBSERVER_METRICS_REFRESH_S:-}
    ports: ["127.0.0.1:${OBSERVER_PORT:-8470}:8470"]
    networks: [default, database]
    volumes: [observer:/data]
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    <<: *service
    # A volume opens only under the major version that made it. deploy/up.sh sets the latest for a new installation;
    # those of release 0.1.0 have no such setting.
    image: postgres:${POSTGRES_MAJOR:-17}
    shm_size: 256mb
    environment:
      # From 18 on, the image's default lies outside the volume below.
      PGDATA: /var/lib/postgresql/data
      POSTGRES_USER: observer
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/up.sh}
    networks: [database]
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=observer]
      interval: 5s
      start_period: 60s

  # Prometheus holds what Observer's token protects, so it requires that token too.
  prometheus-auth:
    <<: *service
    build: .
    restart: "no"
    # A new volume belongs to root.
    user: "0:0"
    read_only: true
    cap_drop: [ALL]
    network_mode: none
    entrypoint: [python, /etc/prometheus/write_web_config.py, /etc/prometheus-web/web.yml]
    environment:
      OBSERVER_READ_TOKEN: ${OBSERVER_READ_TOKEN:?run deploy/up.sh}
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-web:/etc/prometheus-web
    healthcheck:
      disable: true

  prometheus:
    <<: *service
    image: prom/prometheus:v3.17.0
    cap_drop: [ALL]
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.config.file=/etc/prometheus-web/web.yml
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    secrets: [observer_read_token]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-web:/etc/prometheus-web:ro
      - prometheus:/prometheus
    healthcheck:
      # Not wget, which would show the token in the process list.
      test: [CMD, promtool, check, ready, --url=http://127.0.0.1:9090, --http.config.file=/etc/prometheus/health-check.yml]
      interval: 10s
      start_period: 60s
    depends_on:
      prometheus-auth:
        condition: service_completed_successfully

  grafana:
    <<: *service
    image: grafana/grafana:13.4.1
    cap_drop: [ALL]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/up.sh}
      OBSERVER_READ_TOKEN: ${OBSERVER_READ_TOKEN:?run deploy/up.sh}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=/dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 60s
    depends_on:
      prometheus:
        condition: service_healthy

secrets:
  observer_read_token:
    environment: OBSERVER_READ_TOKEN

networks:
  database:
    internal: true

volumes:
  observer:
  postgres:
  prometheus:
  prometheus-web:
  grafana:
