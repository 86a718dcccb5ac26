"""Awaits that a cancellation must not cut short. `asyncio.shield` would cost a task for each."""

import asyncio
import types
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _Uncancellable:
    """Stands in for a future. A task that cannot cancel what it awaits is cancelled afterwards."""

    __slots__ = ("_asyncio_future_blocking", "add_done_callback", "get_loop")

    def __init__(self, future: "asyncio.Future[Any]") -> None:
        self._asyncio_future_blocking = True  # The mark that `asyncio.isfuture` documents.
        self.add_done_callback = future.add_done_callback
        self.get_loop = future.get_loop

    def cancel(self, msg: object = None) -> bool:
        return False


@types.coroutine
def uninterrupted(operation: Coroutine[Any, Any, _Result]) -> Generator[Any, None, _Result]:
    """Runs `operation` to its end. A cancellation then takes the place of its outcome.

    gRPC frees a batch only if the await on it returns. So a failed future is passed off as a
    finished one, which suits a read (it then has no message) and an abort, but not a write.
    """
    cancelled = False
    try:
        future = operation.send(None)
        while True:
            try:
                yield None if future is None else _Uncancellable(future)
            except asyncio.CancelledError:
                cancelled = True
            except Exception:
                pass  # It is the future's, and is dealt with below.
            if future is not None and future.done() and future.exception():
                future = operation.throw(StopIteration())  # The future's iterator "returns".
            else:
                future = operation.send(None)
    except StopIteration as end:
        result: _Result = end.value
        return result
    finally:
        if cancelled:
            raise asyncio.CancelledError
