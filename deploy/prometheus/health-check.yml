basic_auth:
  username: observer
  password_file: /run/secrets/observer_read_token
