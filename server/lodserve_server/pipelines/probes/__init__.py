"""Tests, at load, of what a pipeline would otherwise only assume about its models."""
