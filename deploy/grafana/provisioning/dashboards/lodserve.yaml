apiVersion: 1
providers:
  - name: lodserve
    type: file
    options: {path: /etc/grafana/dashboards}
