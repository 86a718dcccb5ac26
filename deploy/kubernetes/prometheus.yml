# For a Prometheus in the cluster. The headless Service lists the pods, so it needs no API access.
scrape_configs:
  - job_name: lodserve
    dns_sd_configs:
      - names: [lodserve.lodserve.svc.cluster.local]
        type: A
        port: 8002
    # For the overlay with-tls:
    # scheme: https
    # tls_config: {ca_file: /secrets/ca.crt, server_name: lodserve}
