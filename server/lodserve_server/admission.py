"""Refuses work early, rather than queue it without bound."""

from lodserve_proto.errors import OverloadedError


class Admission:
    """A context manager around each accepted call."""

    def __init__(self, workers: int, max_queue: int) -> None:
        self._workers = workers
        self._max_queue = max_queue
        self.in_flight = 0

    def __enter__(self) -> None:
        if self.in_flight >= self._workers + self._max_queue:
            raise OverloadedError(
                f"the server is busy: its queue is full (--max-queue {self._max_queue})"
            )
        self.in_flight += 1

    def __exit__(self, *exception: object) -> None:
        self.in_flight -= 1
