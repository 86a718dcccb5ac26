"""A long run of mixed calls on a real server: `make soak`."""
