"""A token in a field of a form, which is the only way that DeepStack's clients send one.

The body must then be read before its sender is known. Anyone may send as much of it as a connection
buffers anyway. Only a few requests at a time may send more, which clients need that put the token
after the image.
"""

import re
from typing import NamedTuple

from aiohttp.web import BaseRequest

from lodserve_proto.errors import OverloadedError
from lodserve_server.transports.http.bodies import send_continue

_FREE_BYTES = 64 * 1024
_MOST_BYTES = 4 << 20
_MOST_LONG_SEARCHES = 4
_LONGEST_FIELD = 8192


class FormToken(NamedTuple):
    token: str = ""
    head: bytes = b""  # The part of the body that was read in search of it.


NO_FORM_TOKEN = FormToken()


class FormTokens:
    def __init__(self) -> None:
        self._long_searches = 0

    async def find(self, request: BaseRequest, field: str) -> FormToken:
        if request.content_type != "multipart/form-data":
            return NO_FORM_TOKEN
        await send_continue(request)
        name = re.escape(field).encode()
        pattern = re.compile(
            rb' name=(?:"%b"|%b)\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{0,4096})\r\n'
            % (name, name)
        )
        head = bytearray()
        token = await _search(request, pattern, head, _FREE_BYTES)
        if token is None and not request.content.at_eof():
            if self._long_searches == _MOST_LONG_SEARCHES:
                raise OverloadedError(f"the server is busy: put {field} before the form's files")
            self._long_searches += 1
            try:
                token = await _search(request, pattern, head, _MOST_BYTES)
            finally:
                self._long_searches -= 1
        return FormToken(token or "", bytes(head))


async def _search(
    request: BaseRequest, pattern: re.Pattern[bytes], head: bytearray, most: int
) -> str | None:
    while len(head) < most and (piece := await request.content.read(_FREE_BYTES)):
        start = max(len(head) - _LONGEST_FIELD, 0)
        head += piece
        if match := pattern.search(head, start):
            return match[1].decode(errors="replace")
    return None
