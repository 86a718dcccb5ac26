"""The export of metrics to Prometheus."""
