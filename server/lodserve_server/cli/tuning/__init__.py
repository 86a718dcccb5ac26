"""The parts of `lodserve tune`."""
