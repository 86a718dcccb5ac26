# lodserve, Prometheus and Grafana: docker compose -f deploy/compose.yaml up -d
# The console is then at http://localhost:8000, and Grafana at http://localhost:3000.
# None of them asks for a password, so ports are published on loopback. To open one to the
# network, set LODSERVE_PUBLISH or GRAFANA_PUBLISH to an address such as 0.0.0.0.
# compose.tls.yaml adds TLS and tokens to lodserve.
name: lodserve

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local
    options: {max-size: 5m, max-file: "2"}

services:
  lodserve:
    <<: *service
    image: lodserve
    build: ..
    pull_policy: never
    command: [serve]
    user: "10001"
    environment:
      LODSERVE_HTTP_PORT: "8000"
      # For a browser that reaches the box under a public name; see docs/http.md.
      # LODSERVE_ALLOWED_ORIGINS: http://box.example.com:8000
    # To share the board, use `cpuset: 4-7` and not `cpus`: a quota stalls calls midway.
    ports:
      - ${LODSERVE_PUBLISH:-127.0.0.1}:8000:8000
      - ${LODSERVE_PUBLISH:-127.0.0.1}:8001:8001
      - 127.0.0.1:8002:8002
    # Fill it first, from the checkout's root: python deploy/pipelines/fetch.py NAME --into pipelines
    volumes:
      - ${LODSERVE_PIPELINES:-../pipelines}:/pipelines:ro

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=512MB
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lodserve.json
    ports:
      - ${GRAFANA_PUBLISH:-127.0.0.1}:3000:3000
    tmpfs: [/tmp]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  grafana:
