"""Reads a request's body, within a limit on its size as sent and as inflated."""

import asyncio
import io
import zlib

from aiohttp import HttpVersion11
from aiohttp.web import BaseRequest

from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.wording import byte_size

# Inflating this much takes about a millisecond, after which other calls get the loop.
_INFLATED_AT_ONCE = 256 * 1024
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read_body(request: BaseRequest, most: int, limit_name: str, head: bytes = b"") -> bytes:
    """`head` is the part that has been read already."""
    headers, content = request.headers, request.content
    if (length := request.content_length) and length > most:
        raise TooLargeError(
            f"the body has {byte_size(length)}, but {limit_name} is {byte_size(most)}"
        )
    encoding = headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity" and length and content.is_eof():
        return head + content.read_nowait()
    inflater = None if encoding == "identity" else _Inflater(encoding)
    if not head:
        await send_continue(request)

    # Unlike a list of pieces, the buffer becomes the result without a copy. It is closed because
    # an error's traceback may keep this frame until the next garbage collection.
    with io.BytesIO() as body:
        received = 0
        while piece := head or await content.readany():
            head = b""
            received += len(piece)
            if inflater:
                await inflater.inflate(piece, body, most)
            else:
                body.write(piece)
            if max(received, body.tell()) > most:
                what = "the inflated body" if inflater else "the body"
                raise TooLargeError(f"{what} is larger than {limit_name}, {byte_size(most)}")
        if inflater:
            inflater.check_end()
        return body.getvalue()


async def send_continue(request: BaseRequest) -> None:
    """A client that waits for this sends no body if its headers are refused."""
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version >= HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")


class _Inflater:
    def __init__(self, encoding: str) -> None:
        if encoding not in _WINDOW_BITS:
            raise InvalidArgumentError(
                f"Content-Encoding must be gzip or deflate, not {encoding[:40]!r}"
            )
        self._encoding = encoding
        self._stream = zlib.decompressobj(_WINDOW_BITS[encoding])

    async def inflate(self, piece: bytes, body: io.BytesIO, most: int) -> None:
        """Stops soon after `body` has passed `most` bytes."""
        while body.tell() <= most:
            try:
                size = body.write(self._stream.decompress(piece, _INFLATED_AT_ONCE))
            except zlib.error as error:
                raise self._invalid(str(error)) from None
            if self._stream.unused_data:
                raise self._invalid("more data follows its end")
            if size < _INFLATED_AT_ONCE:
                return
            piece = self._stream.unconsumed_tail
            await asyncio.sleep(0)

    def check_end(self) -> None:
        if not self._stream.eof:
            raise self._invalid("it is cut short")

    def _invalid(self, why: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"the body is not valid {self._encoding}: {why}")
