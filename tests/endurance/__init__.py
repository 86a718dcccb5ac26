"""Long runs against a real server: `make soak` and `make overload`."""
