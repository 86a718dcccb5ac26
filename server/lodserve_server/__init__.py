"""The lodserve server and its command line."""
