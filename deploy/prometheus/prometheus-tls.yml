# prometheus.yml, for a server with --metrics-tls.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lodserve
    scheme: https
    tls_config:
      ca_file: /secrets/ca.crt
      server_name: lodserve
    static_configs:
      - targets: ["lodserve:8002"]
