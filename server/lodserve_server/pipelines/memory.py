"""How a step asks for working memory before it allocates."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lodserve_proto.errors import TooLargeError


class NoRoomError(TooLargeError):
    """The server has too little memory for a step, whatever other calls hold."""


class Footprint(NamedTuple):
    """A pipeline's memory, as measured when it loaded."""

    resident_bytes: int = 0  # Its models and files, with the libraries that it was first to import.
    working_bytes: int = 0  # The most that a call of its dry run reserved.


class Reservation:
    """The working memory of one run or one load. This base class grants any amount."""

    def __init__(self) -> None:
        self.held = 0
        self.peak = 0

    @property
    def spare(self) -> int:
        """The bytes that `take` would grant without waiting. Cut a batch to fit in them."""
        return sys.maxsize

    def take(self, size: int, what: str) -> None:
        """Holds `size` more bytes until the step ends. It may wait, or refuse the call.

        `what` begins the message of a refusal, as in "decoding Image[2]". After each step, the
        pipeline holds only the size of the values that are still in use.
        """
        self.resize(self.held + size, what)

    @contextmanager
    def borrow(self, size: int, what: str) -> Iterator[None]:
        """Like `take`, for memory that is freed again within the block."""
        self.take(size, what)
        try:
            yield
        finally:
            self.resize(self.held - size, what)

    def resize(self, size: int, what: str) -> None:
        self.held = size
        self.peak = max(self.peak, size)

    @contextmanager
    def watching(self, interrupt: Callable[[], None], what: str) -> Iterator[None]:
        """For work of unknown size in a load. It is interrupted and refused if memory runs out."""
        yield

    def keep(self, size: int, owner: object) -> int:
        """Ends a load that made the process grow by `size`. Returns what stays for `owner`."""
        self.held = 0
        return size
