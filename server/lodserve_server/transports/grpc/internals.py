"""Everything in the server that depends on the internals of grpcio or asyncio.

tests/server/test_grpc_internals.py shows on bare grpcio that each workaround is still needed.
"""

import asyncio
import logging
import os
import socket
import types
from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc

from lodserve_server.machine.kernel_files import numbered_entries

_Result = TypeVar("_Result")


def reading_handler(
    handle: Callable[[Any, Any], Awaitable[bytes]],
) -> "grpc.RpcMethodHandler[Any, Any]":
    """A unary method whose handler reads the request itself, and so can refuse it unread.

    gRPC runs a handler that is declared as unary only once the whole request has arrived.
    """
    return grpc.stream_unary_rpc_method_handler(handle)


def after_reply(callback: Callable[[object], None]) -> None:
    """Calls back once the running handler's call has ended, and its reply has left.

    gRPC sends a reply after the handler returns, in the handler's own task.
    """
    task: Any = asyncio.current_task()
    task.add_done_callback(callback)


def hide_lost_replies() -> None:
    """Stops gRPC from logging a traceback when a caller leaves while its reply is being sent."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_lost_reply)


def _is_not_a_lost_reply(record: logging.LogRecord) -> bool:
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


class _Uncancellable:
    """Stands in for a future. A task that cannot cancel what it awaits is cancelled afterwards."""

    __slots__ = ("_asyncio_future_blocking", "add_done_callback", "get_loop")

    def __init__(self, future: "asyncio.Future[Any]") -> None:
        self._asyncio_future_blocking = True  # `asyncio.isfuture` documents this mark.
        self.add_done_callback = future.add_done_callback
        self.get_loop = future.get_loop

    def cancel(self, msg: object = None) -> bool:
        return False


@types.coroutine
def uninterrupted(operation: Coroutine[Any, Any, _Result]) -> Generator[Any, None, _Result]:
    """Runs `operation` to its end. A cancellation then takes the place of its outcome.

    gRPC frees an operation's memory, such as a received message, only if its await returns
    normally: see https://github.com/grpc/grpc/issues/43360. So a cancellation is held back, and a
    failed future is presented to gRPC as a finished one. That suits a read, which then has no
    message, and an abort. It would hide the failure of a write.

    `asyncio.shield` would cost a task for each operation, and would not help with a failed one.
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
                pass  # This is the future's own exception, which the next lines handle.
            if future is not None and future.done() and future.exception():
                # StopIteration makes gRPC's await return, as if the future had succeeded.
                future = operation.throw(StopIteration())
            else:
                future = operation.send(None)
    except StopIteration as end:
        result: _Result = end.value
        return result
    finally:
        if cancelled:
            raise asyncio.CancelledError


def hang_up(peers: Collection[str]) -> None:
    """Closes the TCP connections of `peers`, for which gRPC offers no call.

    `peers` are gRPC's names, such as ipv4:10.0.0.7:51234. A connection on a Unix socket cannot be
    closed, because its name does not identify it.
    """
    wanted = {unquote(peer).partition(":")[2].replace("[", "").replace("]", "") for peer in peers}
    for entry in numbered_entries(Path("/proc/self/fd"), "").values():
        with suppress(OSError):
            if entry.is_socket():
                _shut_if_wanted(int(entry.name), wanted)


def _shut_if_wanted(descriptor: int, wanted: Collection[str]) -> None:
    # This works on a copy, since gRPC may close the descriptor and reuse its number at any time.
    copy = os.dup(descriptor)
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with connection:
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            host, port = connection.getpeername()[:2]
            if f"{host.removeprefix('::ffff:')}:{port}" in wanted:
                connection.shutdown(socket.SHUT_RDWR)
