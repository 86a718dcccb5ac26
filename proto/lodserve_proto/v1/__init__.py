"""The lodserve.v1 protocol, and the code that `make generate` writes from it."""
