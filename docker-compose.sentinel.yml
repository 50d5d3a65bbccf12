# Adds a Redis replica and three Sentinels to docker-compose.yml. See .env.example to turn it on.

x-sentinel-password: &sentinel-password ${SENTINEL_PASSWORD:?set it in .env, see .env.example}

x-role: &role
  environment:
    CELERIAC_REDIS_URL: "sentinel://:${REDIS_PASSWORD:?}@sentinel-0:26379/0;\
      sentinel://:${REDIS_PASSWORD:?}@sentinel-1:26379/0;\
      sentinel://:${REDIS_PASSWORD:?}@sentinel-2:26379/0"
    CELERIAC_SENTINEL_MASTER: celeriac
    CELERIAC_SENTINEL_PASSWORD: *sentinel-password
    CELERIAC_DURABILITY: replica

x-redis-script: &redis-script ./k8s/sentinel/redis.sh:/scripts/redis.sh:ro
x-sentinel-script: &sentinel-script ./k8s/sentinel/sentinel.sh:/scripts/sentinel.sh:ro

x-server: &server
  user: redis
  entrypoint: [sh, /scripts/redis.sh]

x-sentinel: &sentinel
  image: redis:7.2-bookworm
  restart: unless-stopped
  logging: {driver: local}
  user: redis
  entrypoint: [sh, /scripts/sentinel.sh]
  # Docker asks this server for a stopped container's name. None answers here, so the look-up
  # fails at once. A slow one would stall the Sentinel, and with it the failover.
  dns: [127.0.0.1]
  healthcheck:
    test: [CMD-SHELL, "redis-cli -p 26379 ping | grep -q PONG"]
    interval: 10s
    timeout: 5s

x-sentinel-settings: &sentinel-settings
  FIRST_PRIMARY: redis:6379
  REDIS_PASSWORD: ${REDIS_PASSWORD:?}
  REDISCLI_AUTH: *sentinel-password

services:
  redis:
    <<: *server
    environment: {OWN_ADDRESS: "redis:6379", FIRST_PRIMARY: "redis:6379"}
    volumes: [*redis-script]

  redis-1:
    <<: *server
    extends: {file: docker-compose.yml, service: redis}
    environment: {OWN_ADDRESS: "redis-1:6379", FIRST_PRIMARY: "redis:6379"}
    volumes: ["redis-1:/data", *redis-script]

  sentinel-0:
    <<: *sentinel
    environment: {<<: *sentinel-settings, OWN_ADDRESS: "sentinel-0:26379"}
    volumes: ["sentinel-0:/data", *sentinel-script]

  sentinel-1:
    <<: *sentinel
    environment: {<<: *sentinel-settings, OWN_ADDRESS: "sentinel-1:26379"}
    volumes: ["sentinel-1:/data", *sentinel-script]

  sentinel-2:
    <<: *sentinel
    environment: {<<: *sentinel-settings, OWN_ADDRESS: "sentinel-2:26379"}
    volumes: ["sentinel-2:/data", *sentinel-script]

  gateway: *role
  worker: *role
  worker-gpu: *role
  keeper: *role
  flower: *role

volumes:
  redis-1:
  sentinel-0:
  sentinel-1:
  sentinel-2:
