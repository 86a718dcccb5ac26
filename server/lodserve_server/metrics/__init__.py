"""What the server counts, and its export to Prometheus."""
