# `make up` runs this, after making the secrets that it mounts. docs/containers.md has the settings.
#
# Each profile has its own server, as a profile can add a service but cannot change one. They share
# the ports and the data, so only one runs at a time.

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "5"}

x-cpu-image: &cpu-image
  context: ..
  dockerfile: docker/Dockerfile

x-environment: &environment
  NDWIRE_TOKENS: /run/ndwire/tokens
  # With no value, each is passed on only if the shell or docker/.env sets it.
  NDWIRE_MEMORY_LIMIT:
  NDWIRE_MEMORY_LIMIT_PER_NAME:
  NDWIRE_GPU_MEMORY_LIMIT:
  NDWIRE_DISK_LIMIT:
  NDWIRE_TLS_CERT:
  NDWIRE_TLS_KEY:
  NDWIRE_TLS_CLIENT_CA:
  NDWIRE_LOG_FORMAT:
  NDWIRE_LOG_LEVEL:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_PROTOCOL:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_SERVICE_NAME:
  OTEL_RESOURCE_ATTRIBUTES:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

# The folder, since a mounted file stays the old one after an editor replaces it by renaming.
x-server-secrets: &server-secrets
  type: bind
  source: ./secrets/server
  target: /run/ndwire
  read_only: true

x-server: &server
  <<: *service
  build: *cpu-image
  environment: *environment
  volumes:
    - *server-secrets
    - data:/var/lib/ndwire
  ports:
    - ${NDWIRE_PUBLISH:-127.0.0.1}:50051:50051
    # Lanes. Clients dial the number that the server listens on.
    - ${NDWIRE_PUBLISH:-127.0.0.1}:50052:50052
    - ${NDWIRE_PUBLISH_WEB:-127.0.0.1}:9464:9464
  networks:
    default: {aliases: [ndwire]}
  # Above the 25 s for which the server drains.
  stop_grace_period: 40s

x-cluster-node: &cluster-node
  <<: *service
  profiles: [cluster]
  build: *cpu-image
  networks: [cluster]
  # The image's check is for a server.
  healthcheck: {disable: true}

services:
  server:
    <<: *server
    profiles: [cpu]

  server-gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: ..
      dockerfile: docker/Dockerfile.cuda
    environment:
      <<: *environment
      # Named, so that the server exits and is restarted if the GPU is missing or fails.
      NDWIRE_DEVICES: ${NDWIRE_DEVICES:-cpu,cuda:0}
    volumes:
      - *server-secrets
      - data:/var/lib/ndwire
      - cupy-cache:/var/cache/cupy
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  server-cluster:
    <<: *server
    profiles: [cluster]
    environment:
      <<: *environment
      NDWIRE_CLUSTER: tcp://scheduler:8786
    networks:
      default: {aliases: [ndwire]}
      cluster: {}
    # So that the workers are still there while the server drains.
    depends_on: [scheduler, worker]

  scheduler:
    <<: *cluster-node
    entrypoint: [dask]
    command: [scheduler, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:8787"]

  worker:
    <<: *cluster-node
    command: [worker, "tcp://scheduler:8786"]
    depends_on: [scheduler]
    deploy:
      replicas: ${NDWIRE_WORKERS:-2}
      resources:
        # Without limits, each replica would count the whole machine as its own.
        limits:
          cpus: ${NDWIRE_WORKER_CPUS:-2}
          memory: ${NDWIRE_WORKER_MEMORY:-4g}

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      # It has no login, so no setting publishes it further.
      - 127.0.0.1:9090:9090

  grafana:
    <<: *service
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ndwire.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    secrets: [grafana_password]
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - ${NDWIRE_PUBLISH_WEB:-127.0.0.1}:3000:3000
    depends_on: [prometheus]

networks:
  # Whoever reaches a Dask scheduler or worker can run code on it.
  cluster: {internal: true}

secrets:
  grafana_password: {file: ./secrets/grafana_password}

volumes:
  data:
  cupy-cache:
  prometheus:
  grafana:
