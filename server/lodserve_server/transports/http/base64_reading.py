"""Decodes base64 in pieces, so that the event loop runs between them."""

import asyncio
import binascii
import io
import re

import numpy as np

from lodserve_proto.dtypes import TEXT_DTYPES, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.calls.exchange import Claim
from lodserve_server.transports.http.json_reading import PIECE

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_ITEMS_AT_ONCE = 512


async def read_base64_array(texts: Array, claim: Claim) -> Array:
    files = np.empty(texts.size, TEXT_DTYPES["bytes"])
    unpaused = 0
    for index, text in enumerate(texts.flat):
        files[index] = await read_base64(text, claim)
        if (unpaused := unpaused + len(text) + PIECE // _ITEMS_AT_ONCE) > PIECE:
            unpaused = 0
            await asyncio.sleep(0)
    return files.reshape(texts.shape)


async def read_base64(text: str, claim: Claim) -> bytes:
    """Takes a data: URL too, and lines as the program `base64` breaks them."""
    claim(len(text))
    start = prefix.end() if (prefix := _DATA_URL.match(text)) else 0
    file, rest = io.BytesIO(), b""
    try:
        for at in range(start, len(text), 4 * PIECE):
            if at > start:
                await asyncio.sleep(0)
            rest += text[at : at + 4 * PIECE].encode("ascii").translate(None, b" \r\n")
            whole = len(rest) // 4 * 4
            file.write(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        file.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise InvalidArgumentError(
            f"{shown(text[:100])} is not base64; send the file's content, "
            "since the server opens no path or URL"
        ) from None
    return file.getvalue()
