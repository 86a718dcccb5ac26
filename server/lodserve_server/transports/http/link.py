"""An HTTP request as a link of the gate."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from aiohttp.web import BaseRequest

from lodserve_proto.errors import LodserveError
from lodserve_server.context import CallContext


class HttpLink:
    """Implements `Link`. Routes read `request`'s headers and query, `params` and `call`.

    `params` has the parts of the path that the route's template names.
    """

    def __init__(self, request: BaseRequest, params: Mapping[str, str]) -> None:
        self.request = request
        self.params = params
        self.interruption: LodserveError | None = None
        self.peer = f"ipv4:{request.remote}:0"
        self.call = CallContext(self.peer, None, self.metadata)
        self.on_body: Callable[[bytes], Awaitable[None]] | None = None
        self._after_reply: Callable[[object], None] | None = None
        self._task = asyncio.current_task()

    def metadata(self) -> list[tuple[str, str]]:
        return [(name.lower(), value) for name, value in self.request.headers.items()]

    async def read(self) -> bytes:
        body = await self.request.content.read()
        if self.on_body:
            await self.on_body(body)
        return body

    async def write(self, message: bytes) -> None:
        raise NotImplementedError("HTTP carries no streams")

    async def interrupt(self, error: LodserveError) -> None:
        self.interruption = error
        if self._task:
            self._task.cancel()

    def after_reply(self, callback: Callable[[object], None]) -> None:
        self._after_reply = callback

    def close(self) -> None:
        """Called once the reply has left, or never will."""
        callback, self._after_reply, self.on_body = self._after_reply, None, None
        if callback:
            callback(None)
