"""How a step asks for working memory before it allocates."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
