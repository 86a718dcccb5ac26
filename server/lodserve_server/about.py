"""The installed package."""


def version() -> str:
    from importlib import metadata  # Slow to import, and most commands do not need it.

    return metadata.version("lodserve")
