"""lodserve's own protocol."""
