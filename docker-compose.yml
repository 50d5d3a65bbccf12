# docs/deploying.md has the first start: passwords in .env, then an API key, then `up`.
name: celeriac

x-redis-url: &redis-url redis://:${REDIS_PASSWORD:?set it in .env, see .env.example}@redis:6379/0
x-database-url: &database-url postgresql://celeriac:${POSTGRES_PASSWORD:?set it in .env, see .env.example}@postgres:5432/celeriac

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # Unlike the default, it rotates.

x-role: &role
  <<: *service
  build: {context: ., dockerfile: api/Dockerfile}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}

x-after-migration: &after-migration
  redis: {condition: service_healthy}
  migrate: {condition: service_completed_successfully}

x-settings: &settings
  CELERIAC_REDIS_URL: *redis-url
  CELERIAC_LOG_FORMAT: json
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
  OTEL_TRACES_SAMPLER: ${OTEL_TRACES_SAMPLER:-}
  OTEL_TRACES_SAMPLER_ARG: ${OTEL_TRACES_SAMPLER_ARG:-}

x-file-settings: &file-settings
  <<: *settings
  CELERIAC_FILES_URL: /files

x-check: &check
  interval: 10s
  timeout: 5s
  start_period: 60s

x-heartbeat: &heartbeat
  <<: *check
  test: [CMD-SHELL, 'find "$$CELERIAC_HEARTBEAT_FILE" -mmin -1 | grep -q .']

x-worker-settings: &worker-settings
  <<: *file-settings
  CELERIAC_HEARTBEAT_FILE: /tmp/heartbeat
  CELERIAC_DRAIN_S: "60"
  HF_TOKEN: ${HF_TOKEN:-}

x-worker: &worker
  <<: *role
  build: {context: ., dockerfile: workers/Dockerfile}
  command: [worker, /models]
  volumes: ["model-cache:/cache", "files:/files"]
  healthcheck: *heartbeat
  stop_grace_period: 75s # Longer than the drain.

services:
  redis:
    <<: *service
    image: redis:7.2-bookworm
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --auto-aof-rewrite-min-size
      - 256mb
      - --rdbcompression
      - "no"
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    volumes: ["redis:/data"]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]

  postgres:
    <<: *service
    image: postgres:17-bookworm
    environment:
      POSTGRES_USER: celeriac
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *check
      # Over TCP, since the server that sets up a new volume answers on the socket too.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, celeriac]

  migrate:
    <<: *role
    restart: "no"
    command: [migrate]
    environment:
      CELERIAC_DATABASE_URL: *database-url
    depends_on:
      postgres: {condition: service_healthy}

  gateway:
    <<: *role
    command: [gateway, /models]
    volumes: ["files:/files"]
    environment:
      <<: *file-settings
      CELERIAC_DATABASE_URL: *database-url
      CELERIAC_HOST: 0.0.0.0
      CELERIAC_HTTP_PORT: "8000"
      CELERIAC_WEBHOOK_SECRET: ${CELERIAC_WEBHOOK_SECRET:-}
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000"]
    depends_on: *after-migration
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "curl -fsS --noproxy '*' http://127.0.0.1:8000/readyz"]
    stop_grace_period: 15s

  worker:
    <<: *worker
    environment:
      <<: *worker-settings
      CELERIAC_MODELS: ${CPU_MODELS:-}
      NVIDIA_VISIBLE_DEVICES: none # So that it doesn't warn of the host's GPUs.

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    environment:
      <<: *worker-settings
      CELERIAC_MODELS: ${GPU_MODELS:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  keeper:
    <<: *role
    command: [keeper]
    volumes: ["files:/files"]
    environment:
      <<: *file-settings
      CELERIAC_DATABASE_URL: *database-url
      CELERIAC_HEARTBEAT_FILE: /tmp/heartbeat
      CELERIAC_WEBHOOK_SECRET: ${CELERIAC_WEBHOOK_SECRET:-}
    depends_on: *after-migration
    healthcheck: *heartbeat

  flower:
    <<: *role
    command: [flower]
    environment:
      <<: *settings
      CELERIAC_HOST: 0.0.0.0
      CELERIAC_FLOWER_HTTP_PORT: "5555"
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?set it in .env, see .env.example}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "curl -fsS --noproxy '*' http://127.0.0.1:5555/healthcheck"]

volumes:
  redis:
  postgres:
  model-cache:
  files:
