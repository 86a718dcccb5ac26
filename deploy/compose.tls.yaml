# Adds TLS and tokens: docker compose -f deploy/compose.yaml -f deploy/compose.tls.yaml up -d
# The folder holds tls.crt, tls.key, tokens and ca.crt; see docs/deployment.md.
services:
  lodserve:
    environment:
      LODSERVE_TLS_CERT: /secrets/tls.crt
      LODSERVE_TLS_KEY: /secrets/tls.key
      LODSERVE_TOKEN_FILE: /secrets/tokens
      LODSERVE_METRICS_TLS: "true"
      # For mutual TLS:
      # LODSERVE_TLS_CLIENT_CA: /secrets/ca.crt
    # The whole folder, since a mounted file would not follow a rename.
    volumes:
      - ${LODSERVE_SECRETS:-../secrets}:/secrets:ro

  prometheus:
    command:
      - --config.file=/etc/prometheus/prometheus-tls.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=512MB
    volumes:
      - ${LODSERVE_SECRETS:-../secrets}/ca.crt:/secrets/ca.crt:ro
