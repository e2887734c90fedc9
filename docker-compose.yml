# hitmill on one host. docs/deployment.md has the settings, which go in a file named .env beside this one.
#
#   docker compose up --detach --scale worker=4
#   docker compose --profile gpu up --detach --scale worker=0 --scale gpu-worker=2
#   docker compose exec api cat /data/token
name: hitmill

x-container: &container
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # It rotates the logs, which the default driver does not.

x-hitmill: &hitmill
  <<: *container
  build: {context: ., target: cpu}
  init: true
  env_file: [{path: .env, required: false}]
  environment:
    HITMILL_REDIS_URL: redis://redis:6379/0
    HITMILL_REDIS_PASSWORD_FILE: /secrets/redis-password
    HITMILL_BLOB_URL: ${BLOB_URL:-/blobs}
  depends_on:
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *hitmill
  command: [worker]
  volumes:
    - secrets:/secrets:ro
    - ${BLOB_FOLDER:-blobs}:/blobs
    - cache:/cache
    - gpu-locks:/gpu-locks
  # A worker finishes its job before it stops. If that takes longer, the job runs again elsewhere.
  stop_grace_period: 5m
  healthcheck:
    test: [CMD, hitmill, worker, --check]
    interval: 30s
    timeout: 20s
    start_period: 5m # The first start compiles the kernels.

services:
  # Generates Redis's password at the first start, so that there is no default password.
  password:
    <<: *container
    build: {context: ., target: cpu}
    restart: "no"
    network_mode: none
    entrypoint: [sh, -euc]
    command:
      - |
        cd /secrets
        test -s redis-password || openssl rand -hex 32 > redis-password
        echo "requirepass $$(cat redis-password)" > redis.conf
    volumes:
      - secrets:/secrets

  redis:
    <<: *container
    image: redis:8
    user: redis
    entrypoint: [redis-server, /secrets/redis.conf]
    # A job is on disk before its 202 is sent, and a full Redis refuses new jobs instead of dropping old ones.
    command: >-
      --port 6379 --dir /data --save "" --appendonly yes --appendfsync always
      --maxmemory ${REDIS_MAXMEMORY:-4gb} --maxmemory-policy noeviction
    volumes:
      - secrets:/secrets:ro
      - redis:/data
    depends_on:
      password: {condition: service_completed_successfully}
    stop_grace_period: 1m
    healthcheck:
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis-password) redis-cli -p 6379 ping | grep PONG"]
      interval: 5s
      start_period: 5m # Redis answers once it has read its append-only file.

  api:
    <<: *hitmill
    command: [api]
    ports:
      - ${API_ADDRESS:-127.0.0.1:8000}:8000
    volumes:
      - secrets:/secrets:ro
      - ${BLOB_FOLDER:-blobs}:/blobs
      - api:/data # Holds the token, which is generated unless HITMILL_API_TOKEN is set.
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://localhost:8000/readyz')"]
      interval: 10s
      timeout: 10s
      start_period: 1m

  worker: *worker

  # Every replica sees all GPUs, and locks a free one in the volume gpu-locks.
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: cuda, args: {CUDA: "${CUDA:-13}"}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  api:
  blobs:
  cache:
  gpu-locks:
  redis:
  secrets:
