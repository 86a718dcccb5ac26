"""Recovers the status of a stream that ends during a write.

grpc.aio then sets two statuses on the call, in either order: the real one, and one of its own.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

import grpc

from lodserve._retries import has_lost_its_status

_LOOKS = 200
_SECONDS_BETWEEN_LOOKS = 0.005


class TrueStatus:
    def __init__(self, call: Any) -> None:
        self._call = call
        self._found: grpc.RpcError | None = None
        call.add_done_callback(self._look)

    async def behind(self, error: grpc.RpcError) -> grpc.RpcError:
        if not has_lost_its_status(error):
            return error
        for _ in range(_LOOKS):  # Nothing announces the second status.
            self._look(self._call)
            if self._found:
                return self._found
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return error

    def _look(self, call: Any) -> None:
        """It must not yield, or the second status could replace the first meanwhile."""
        code, details = _at_once(call.code()), _at_once(call.details())
        trailers = _at_once(call.trailing_metadata())
        status = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details)
        if code is not grpc.StatusCode.OK and not has_lost_its_status(status):
            self._found = status


def _at_once(question: Coroutine[Any, Any, Any]) -> Any:
    try:
        question.send(None)
    except StopIteration as answer:
        return answer.value
    raise AssertionError("a call that is done answers without waiting")
