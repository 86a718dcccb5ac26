"""HTTP routes: thin adapters on the request path."""
