"""Just enough of protobuf's wire format to keep protobuf from copying large payloads."""

from collections.abc import Iterator

ALIGNMENT = 16

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FILLER_FIELD = 15

# Below this size, copying is faster than walking the fields in Python.
SMALLEST_DETACHED = 128 * 1024
_MOST_FIELDS = 256


class _UnusualMessageError(Exception):
    """The message must be left to protobuf, which parses it or says what is wrong."""


def field_prefix(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a length-delimited field whose number is below 16."""
    if size < 0x80:
        return bytes((number << 3 | _DELIMITED, size))
    encoded = [number << 3 | _DELIMITED]
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    encoded.append(size)
    return bytes(encoded)


_FILLERS = [
    field_prefix(_FILLER_FIELD, size - 2) + bytes(size - 2) if size else b""
    for size in (gap + ALIGNMENT * (gap == 1) for gap in range(ALIGNMENT))
]


def filler(position: int) -> bytes:
    """A padding field that readers skip. Written at `position`, it ends at an aligned offset."""
    return _FILLERS[-position % ALIGNMENT]


def detach_payloads(message: bytes, outer: int, inner: int) -> tuple[bytes, dict[int, slice]]:
    """Cuts the bytes field `inner` out of each element of the repeated field `outer`.

    Returns the rest of the message, and where each element's payload lies in the original. An
    unusual message comes back whole.
    """
    rest: list[bytes] = []
    payloads: dict[int, slice] = {}
    elements = 0
    try:
        for number, whole, content in _fields(message, slice(0, len(message))):
            if number != outer or content is None:
                rest.append(message[whole])
                continue
            kept = []
            for inner_number, inner_whole, payload in _fields(message, content):
                if inner_number == inner and payload is not None:
                    payloads[elements] = payload
                else:
                    kept.append(message[inner_whole])
            rest += [field_prefix(outer, sum(map(len, kept))), *kept]
            elements += 1
    except _UnusualMessageError:
        return message, {}
    return b"".join(rest), payloads


def detach_field(message: bytes, number: int) -> tuple[bytes, list[slice]]:
    """Works like `detach_payloads`, but on a repeated bytes field of the message itself."""
    rest, payloads = [], []
    try:
        for field, whole, content in _fields(message, slice(0, len(message))):
            if field == number and content is not None:
                payloads.append(content)
            else:
                rest.append(message[whole])
    except _UnusualMessageError:
        return message, []
    return b"".join(rest), payloads


def _fields(message: bytes, span: slice) -> Iterator[tuple[int, slice, slice | None]]:
    """Each field's number, its whole span, and that of its content if it is length-delimited."""
    end = span.start
    for _ in range(_MOST_FIELDS):
        if end == span.stop:
            return
        start = end
        tag, end = _read_varint(message, start)
        content = None
        if tag & 7 == _DELIMITED:
            size, end = _read_varint(message, end)
            content = slice(end, end := end + size)
        elif tag & 7 == _VARINT:
            _, end = _read_varint(message, end, longest=10)
        elif tag & 7 in (_FIXED64, _FIXED32):
            end += 8 if tag & 7 == _FIXED64 else 4
        else:
            break
        if end > span.stop:
            break
        yield tag >> 3, slice(start, end), content
    raise _UnusualMessageError


def _read_varint(message: bytes, position: int, longest: int = 5) -> tuple[int, int]:
    """Returns the value and the position after it. Protobuf allows a tag or a size five bytes."""
    if position < len(message) and message[position] < 0x80:
        return message[position], position + 1
    value = 0
    for index, byte in enumerate(message[position : position + longest]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise _UnusualMessageError
