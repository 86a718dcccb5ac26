"""Thin adapters from each protocol to the request path."""
