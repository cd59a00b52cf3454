# The demo as four parties: `docker compose up`. Reports appear under examples/reports.
name: fedaim

x-party: &party
  build: .
  user: "${FEDAIM_UID:-1000}:${FEDAIM_GID:-1000}"
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    OMP_NUM_THREADS: "${FEDAIM_THREADS:-1}"

x-site: &site
  <<: *party
  depends_on:
    server:
      condition: service_healthy
  healthcheck:
    # A site touches this file at each heartbeat that the server accepts.
    test: [CMD-SHELL, "find /out/.connected -mmin -1 | grep -q ."]
    interval: 15s
    start_period: 2m

services:
  provision:
    <<: *party
    network_mode: none
    command:
      - sh
      - -c
      - >-
        fedaim demo --for-deployment --out /demo &&
        fedaim provision /demo/federation.toml --address ${FEDAIM_HOST:-server}:${FEDAIM_PORT:-9443} --out /kits
    volumes:
      - server-kit:/kits/server
      - site-a-kit:/kits/sites/site-a
      - site-a-data:/demo/site-a
      - site-b-kit:/kits/sites/site-b
      - site-b-data:/demo/site-b
      - site-c-kit:/kits/sites/site-c
      - site-c-data:/demo/site-c

  server:
    <<: *party
    command: fedaim server /kit --out /out
    depends_on:
      provision:
        condition: service_completed_successfully
    healthcheck:
      test:
        - CMD-SHELL
        - python -c "import socket; socket.create_connection(('127.0.0.1', ${FEDAIM_PORT:-9443}), 3)"
      interval: 5s
      start_period: 1m
    volumes:
      - server-kit:/kit:ro
      - ./examples/reports/server:/out

  site-a:
    <<: *site
    command: fedaim client /kit --data /data/site.toml --out /out
    volumes:
      - site-a-kit:/kit:ro
      - site-a-data:/data:ro
      - ./examples/reports/site-a:/out

  site-b:
    <<: *site
    command: fedaim client /kit --data /data/site.toml --out /out
    volumes:
      - site-b-kit:/kit:ro
      - site-b-data:/data:ro
      - ./examples/reports/site-b:/out

  site-c:
    <<: *site
    command: fedaim client /kit --data /data/site.toml --out /out
    volumes:
      - site-c-kit:/kit:ro
      - site-c-data:/data:ro
      - ./examples/reports/site-c:/out

volumes:
  server-kit:
  site-a-kit:
  site-a-data:
  site-b-kit:
  site-b-data:
  site-c-kit:
  site-c-data:
