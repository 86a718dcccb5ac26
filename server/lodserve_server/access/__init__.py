"""Who may call: TLS, client certificates and tokens."""
