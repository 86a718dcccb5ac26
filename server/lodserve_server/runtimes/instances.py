"""Shares a runtime's objects that can serve only one run at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from lodserve_kernels._native import stop_if_cancelled

_Instance = TypeVar("_Instance")
_CANCEL_CHECK_SECONDS = 0.05


class Instances(Generic[_Instance]):
    """All are made at load, so that no call pays for one, and none reads the model's files."""

    def __init__(self, instances: Iterable[_Instance]) -> None:
        self._free = list(instances)
        self._returned = threading.Condition()

    @contextmanager
    def borrow(self) -> Iterator[_Instance]:
        """Lends the one that was used last, whose memory is warm. Waits if all are in use."""
        with self._returned:
            while not self._free:
                self._returned.wait(_CANCEL_CHECK_SECONDS)
                stop_if_cancelled()
            instance = self._free.pop()
        try:
            yield instance
        finally:
            self._give_back(instance)

    def for_each_idle(self, action: Callable[[_Instance], object]) -> None:
        """Borrows one at a time, so that the others stay free for calls."""
        for instance in list(self._free):
            with self._returned:
                if instance not in self._free:
                    continue
                self._free.remove(instance)
            try:
                action(instance)
            finally:
                self._give_back(instance)

    def _give_back(self, instance: _Instance) -> None:
        with self._returned:
            self._free.append(instance)
            self._returned.notify()
