"""gRPC services: thin adapters on the request path."""
