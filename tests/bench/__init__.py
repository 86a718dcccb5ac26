"""Benchmarks: see `make bench ARGS=--help`."""
