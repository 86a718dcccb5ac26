"""The lodserve client."""
