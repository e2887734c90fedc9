# GPU workers that join the service of another host, which runs with compose.hub.yml.
# They need redis.crt and .env in this directory; docs/deployment.md says what goes in them.
#
#   docker compose -f deploy/compose.node.yml up --detach --scale gpu-worker=4
name: hitmill-node

services:
  # Every replica sees all GPUs, and locks a free one in the volume gpu-locks.
  gpu-worker:
    build: {context: .., target: cuda, args: {CUDA: "${CUDA:-13}"}}
    command: [worker]
    init: true
    env_file: [.env]
    environment:
      HITMILL_REDIS_URL: >-
        rediss://:${REDIS_PASSWORD:?copy it from the hub}@${REDIS_HOST:?set it to the hub's name}:6380/0?ssl_ca_certs=/redis.crt
      HITMILL_BLOB_URL: ${BLOB_URL:?set it to the hub's s3:// address, or to /blobs with a shared BLOB_FOLDER}
    volumes:
      - {type: bind, source: ./redis.crt, target: /redis.crt, read_only: true}
      - ${BLOB_FOLDER:-blobs}:/blobs
      - cache:/cache
      - gpu-locks:/gpu-locks
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    restart: unless-stopped
    stop_grace_period: 5m
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: {driver: local}
    healthcheck:
      test: [CMD, hitmill, worker, --check]
      interval: 30s
      timeout: 20s
      start_period: 5m

volumes:
  blobs:
  cache:
  gpu-locks:
