from collections.abc import Callable
from typing import NamedTuple


class Reader(NamedTuple):
    """One format that the decoders' fuzzer feeds."""

    name: str
    samples: list[bytes]
    build: Callable  # (choices) -> well-formed bytes
    read: Callable  # (bytes, counter of goals)
