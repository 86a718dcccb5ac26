"""Pipelines: folders that wrap models in operators. docs/pipelines.md describes the format."""
