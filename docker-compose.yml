# The service and PostgreSQL. See docs/deployment.md.
#
#   docker compose up --build --wait               on CPUs
#   docker compose up --build --wait whale-gpu     on NVIDIA GPUs; naming the service turns on its profile, gpu
name: whale

x-service: &service
  # Reaps the processes that jobs leave behind.
  init: true
  restart: unless-stopped
  depends_on:
    postgres:
      condition: service_healthy
  environment:
    WHALE_DATABASE_URL: postgresql://whale@postgres/whale
    # Apart from the URL, so that it may hold any character.
    PGPASSWORD: ${POSTGRES_PASSWORD:-whale}
    # When this is empty, the first start writes a token to /data/token.
    WHALE_TOKEN: ${WHALE_TOKEN:-}
  healthcheck:
    test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz', timeout=4)"]
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  whale:
    <<: *service
    build: .
    ports:
      - ${WHALE_BIND:-127.0.0.1}:${WHALE_PORT:-8000}:8000
    volumes:
      - home:/data

  whale-gpu:
    <<: *service
    profiles: [gpu]
    build:
      context: .
      args:
        EXTRAS: postgres,gpu
    ports:
      - ${WHALE_BIND:-127.0.0.1}:${WHALE_GPU_PORT:-8001}:8000
    volumes:
      # Its own, so that its jobs are never taken by the service without GPUs.
      - gpu-home:/data
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: whale
      POSTGRES_DB: whale
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-whale}
    healthcheck:
      # Over TCP, which the image's temporary server during its first start does not listen on.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "whale", "--dbname", "whale"]
      interval: 5s
      timeout: 5s
      retries: 12
    volumes:
      - database:/var/lib/postgresql/data

volumes:
  home:
  gpu-home:
  database:
