# One caserver with Postgres, Prometheus and Grafana. ./up.sh makes the secrets and, once, the CA, and starts it.
name: caserver

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    <<: *confined
    image: postgres:18
    user: postgres
    environment:
      POSTGRES_USER: caserver
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run up.sh, which writes .env}
    volumes: ["database:/var/lib/postgresql"]
    networks: [database]
    healthcheck:
      # While the image sets a database up, its server listens on the socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=caserver]
      interval: 2s
      retries: 30

  caserver:
    <<: *confined
    build: {context: ../.., dockerfile: deployments/Dockerfile}
    read_only: true
    ulimits: {core: 0}
    environment:
      CASERVER_NO_PRIVATE_DATABASE: "true"
      # No TLS, since only these two containers are on the database's network.
      CASERVER_DATABASE_URL: postgres://caserver:${POSTGRES_PASSWORD}@postgres/caserver?sslmode=disable
      CASERVER_MASTER_KEY_FILE: /run/secrets/master.key
      CASERVER_TLS_NAME: localhost,caserver${TLS_NAMES:+,${TLS_NAMES}}
    secrets: [master.key]
    volumes: ["state:/var/lib/caserver"]
    networks: [default, database]
    ports: ["${PUBLISH:-127.0.0.1:8443}:8443"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, caserver, service, status]
      interval: 5s
      start_period: 1m

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    read_only: true
    secrets: [viewer.token, trust.pem]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run up.sh, which writes .env}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/caserver.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/caserver.yaml:ro
      - ../prometheus/dashboard.json:/etc/grafana/dashboards/caserver.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

secrets:
  master.key: {file: secrets/master.key}
  viewer.token: {file: secrets/viewer.token}
  trust.pem: {file: secrets/trust.pem}

networks:
  database: {internal: true}

volumes:
  database:
  state:
  metrics:
  grafana:
