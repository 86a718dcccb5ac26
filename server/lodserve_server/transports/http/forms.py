"""The fields of a form."""

import asyncio
import re
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from typing import NamedTuple
from urllib.parse import parse_qsl

from lodserve_kernels.limits import Limits
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.wording import byte_size
from lodserve_server.calls.exchange import Claim

SHAPE_HEADER = "Lodserve-Shape"
_BOUNDARY = re.compile(r'multipart/form-data\s*;.*?\bboundary="?([^";]{1,200})', re.IGNORECASE)
_LONGEST_HEADERS = 4096
_LONGEST_ENCODED_FORM = 1 << 17
_SEARCHED_AT_ONCE = 1 << 20


class Field(NamedTuple):
    name: str
    data: bytes
    is_file: bool = False
    shape: str | None = None  # Its header Lodserve-Shape.


def delimiter_of(content_type: str, body: bytes) -> bytes | None:
    """What stands between the fields, if the body is the multipart form that its type claims."""
    if match := _BOUNDARY.match(content_type):
        delimiter = b"--" + match[1].strip().encode(errors="surrogateescape")
        if body.find(delimiter, 0, _LONGEST_HEADERS) >= 0:
            return delimiter
    return None


async def multipart_fields(
    body: bytes, delimiter: bytes, limits: Limits, claim: Claim
) -> list[Field]:
    fields: list[Field] = []
    at = body.index(delimiter) + len(delimiter)
    while not body.startswith(b"--", at):
        if len(fields) == limits.max_tensors:
            raise limits.refusal("max_tensors", "the form has too many fields")
        blank = body.find(b"\r\n\r\n", at, at + _LONGEST_HEADERS)
        if blank < 0:
            raise InvalidArgumentError(
                f"the form's field {len(fields) + 1} has no blank line after its headers"
            )
        end = await _find(body, b"\r\n" + delimiter, blank + 2)
        claim(end - blank)
        headers = HeaderParser().parsestr(body[at:blank].decode(errors="replace").lstrip())
        is_file = _parameter(headers, "filename") is not None
        name = _parameter(headers, "name") or ""
        fields.append(Field(name, body[blank + 4 : end], is_file, headers[SHAPE_HEADER]))
        at = end + 2 + len(delimiter)
        if len(fields) % 8 == 0:
            await asyncio.sleep(0)
    return fields


def encoded_fields(body: bytes, limits: Limits) -> list[Field]:
    """The fields of a body such as `a=1&b=two+words`."""
    if len(body) > _LONGEST_ENCODED_FORM:
        raise TooLargeError(
            f"a URL-encoded form may take {byte_size(_LONGEST_ENCODED_FORM)}; "
            "send a multipart form or JSON"
        )
    if body.count(b"&") >= limits.max_tensors:
        raise limits.refusal("max_tensors", "the form has too many fields")
    pairs = parse_qsl(body.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [
        Field(name.encode("latin-1").decode(errors="replace"), value.encode("latin-1"))
        for name, value in pairs
    ]


async def _find(body: bytes, wanted: bytes, start: int) -> int:
    for at in range(start, len(body), _SEARCHED_AT_ONCE):
        if (found := body.find(wanted, at, at + _SEARCHED_AT_ONCE + len(wanted))) >= 0:
            return found
        await asyncio.sleep(0)
    raise InvalidArgumentError("the form ends before its last boundary")


def _parameter(headers: Message, name: str) -> str | None:
    try:
        value = headers.get_param(name, header="Content-Disposition")
        return None if value is None else collapse_rfc2231_value(value)
    except (ValueError, TypeError):
        raise InvalidArgumentError("a field of the form has a malformed name") from None
