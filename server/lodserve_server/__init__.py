"""The lodserve server and its command line."""

from lodserve_server.about import version as version
