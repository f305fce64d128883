# See docs/cluster.md. The secrets come from `nasmith secrets > docker/.env`.
name: nasmith

x-nasmith: &nasmith
  image: nasmith:cpu
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu, args: [TORCH_INDEX]}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 256m

x-settings: &settings
  NASMITH_HOME: /srv/nasmith
  NASMITH_LOG_FORMAT: json
  NASMITH_LOG_LEVEL: info

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: nasmith
      POSTGRES_PASSWORD: ${postgres_password:?run nasmith secrets}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, nasmith]
      interval: 5s

  master:
    <<: *nasmith
    command: [nasmith, serve, --master-only, --host, 0.0.0.0]
    environment:
      <<: *settings
      NASMITH_TOKEN: ${token:?run nasmith secrets}
      NASMITH_DATABASE_URL: postgresql+psycopg://nasmith:${postgres_password:?run nasmith secrets}@postgres/nasmith
    volumes: ["state:/srv/nasmith"]
    networks: [default, database]
    ports: ["127.0.0.1:8470:8470"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8470/healthz"]
      interval: 5s
      start_period: 30s

  head:
    <<: *nasmith
    command: [nasmith, node, "head:6379", --head, --no-dashboard]
    environment: &node
      <<: *settings
      RAY_AUTH_TOKEN: ${auth_token:?run nasmith secrets}

  worker:
    <<: *nasmith
    command: [nasmith, node, "head:6379"]
    environment: *node
    depends_on: [head]

  controller:
    <<: *nasmith
    command: [nasmith, controller, --ray, "head:6379"]
    environment:
      <<: *node
      NASMITH_URL: http://master:8470
      NASMITH_TOKEN: ${worker_token:?run nasmith secrets}
    depends_on:
      master: {condition: service_healthy}
      head: {condition: service_started}

networks:
  database: {internal: true}

volumes:
  database:
  state:
