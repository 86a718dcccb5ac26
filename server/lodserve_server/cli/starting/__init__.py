"""What `lodserve init` learns about a model, and the pipeline.toml that it writes."""
