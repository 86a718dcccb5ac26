"""The request path, the scheduler, and the catalog of targets."""
