# OTX_OPT_TOKEN=... POSTGRES_PASSWORD=... docker compose -f docker/compose.yaml up --build
name: otx-opt

x-database: &database
  OTX_OPT_DATABASE_URL: postgresql://otx@database/otx
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}

x-otx-opt: &otx-opt
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - files:/data
  depends_on:
    database:
      condition: service_healthy

services:
  api:
    <<: *otx-opt
    command: [serve, --no-worker, --host, 0.0.0.0]
    environment:
      <<: *database
      OTX_OPT_TOKEN: ${OTX_OPT_TOKEN:?Set OTX_OPT_TOKEN}
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 30s

  worker:
    <<: *otx-opt
    command: [worker]
    environment: *database

  database:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: otx
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since a first start serves the socket for a moment and then restarts.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, otx]
      interval: 2s
      retries: 30

volumes:
  files:
  database:
