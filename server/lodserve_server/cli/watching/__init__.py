"""The parts of `lodserve watch`. `source` and `recording` need the extra `video`."""
