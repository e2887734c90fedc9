# Lets the workers of other hosts join: adds a TLS port to the Redis of docker-compose.yml.
# REDIS_HOST is the name or IPv4 address by which they reach this host.
#
#   docker compose -f docker-compose.yml -f deploy/compose.hub.yml up --detach
services:
  # Generates a self-signed certificate once for each name. Only Redis mounts the volume that holds its key.
  certificate:
    build: {context: ., target: cpu}
    network_mode: none
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      NAME: ${REDIS_HOST:?set it in .env to the name by which the nodes reach this host}
    entrypoint: [sh, -euc]
    command:
      - |
        cd /secrets
        test "$$(cat name 2>/dev/null)" != "$$NAME" || exit 0
        case $$NAME in *[!0-9.]*) kind=DNS ;; *) kind=IP ;; esac
        openssl req -x509 -newkey rsa:3072 -nodes -days 3650 -subj /CN=hitmill-redis \
          -addext "subjectAltName=$$kind:$$NAME" -addext keyUsage=critical,digitalSignature,keyCertSign \
          -keyout redis.key -out redis.crt
        chmod 644 redis.key # Redis runs as another user.
        echo "$$NAME" > name
    volumes:
      - tls:/secrets

  redis:
    entrypoint: >-
      redis-server /secrets/redis.conf
      --tls-port 6380 --tls-cert-file /tls/redis.crt --tls-key-file /tls/redis.key --tls-auth-clients no
    ports:
      - ${REDIS_TLS_ADDRESS:-6380}:6380
    volumes:
      - tls:/tls:ro
    depends_on:
      certificate: {condition: service_completed_successfully}

volumes:
  tls:
