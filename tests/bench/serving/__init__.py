"""lodserve beside other servers: see `make bench-serving ARGS=--help`."""
