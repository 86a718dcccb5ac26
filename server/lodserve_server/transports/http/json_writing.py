"""Writes a reply's JSON in pieces, so that the event loop runs between them."""

import asyncio
import base64
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from lodserve_kernels.limits import Limits
from lodserve_proto.dtypes import Array
from lodserve_server.calls.exchange import Claim

_PIECE_VALUES = 1 << 14
_PIECE_TEXT = 3 << 15  # Base64 encodes three bytes at a time.
_PIECE_BYTES = 1 << 16
_LONG_JOIN = 1 << 22
# JSON escapes this byte, so it can mark where a long value belongs.
_GAP = b"\0"


async def write_json(document: Any, limits: Limits, claim: Claim) -> list[bytes]:
    """Returns the pieces of the text. A short document is written without a pause.

    Whatever may be long must be an array, which keeps its shape, or an iterator, which becomes a
    list. In an array, bytes become base64, and NaN and the infinities become strings.
    """
    pieces = []
    size = paused_at = 0
    for piece in _pieces(document):
        pieces.append(piece)
        size += len(piece)
        if size > limits.max_message_size:
            raise limits.refusal("max_message_size", "the reply's JSON would take too many bytes")
        if size - paused_at > _PIECE_BYTES:
            claim(2 * (size - paused_at))  # Joining the pieces copies them.
            paused_at = size
            await asyncio.sleep(0)
    return pieces


def _pieces(value: Any) -> Iterator[bytes]:
    long_values: list[Any] = []

    def leave_gap(long_value: object) -> orjson.Fragment:
        long_values.append(long_value)
        return orjson.Fragment(_GAP)

    first, *others = orjson.dumps(value, default=leave_gap).split(_GAP)
    yield first
    for long_value, text in zip(long_values, others, strict=True):
        if isinstance(long_value, np.ndarray):
            yield from _array(long_value)
        else:
            yield from _list(map(_pieces, long_value))
        yield text


def _list(runs: Iterator[Iterator[bytes]]) -> Iterator[bytes]:
    """Each of `runs` gives the text of one item, or of several with commas between them."""
    yield b"["
    for index, run in enumerate(runs):
        if index:
            yield b","
        yield from run
    yield b"]"


def _array(array: Array) -> Iterator[bytes]:
    if array.ndim == 0:
        yield from _rows(array.reshape(1))
        return
    row = written_values(array.shape[1:])
    if row > _PIECE_VALUES:
        yield from _list(map(_array, array))
    else:
        step = _PIECE_VALUES // row
        yield from _list(_rows(array[at : at + step]) for at in range(0, len(array), step))


def written_values(shape: tuple[int, ...]) -> int:
    """The elements of an array, or if it has none, the empty lists that JSON holds instead."""
    count = 1
    for size in shape:
        if not size:
            break
        count *= size
    return count


def _rows(rows: Array) -> Iterator[bytes]:
    if rows.dtype != object:
        yield _numbers(np.require(rows, requirements=["C", "A"]))[1:-1]
        return
    is_text = not rows.size or isinstance(rows.item(0), str)
    if is_text and sum(map(len, rows.flat)) <= _PIECE_TEXT:
        yield orjson.dumps(rows.tolist())[1:-1]
        return
    for index, row in enumerate(rows):
        if index:
            yield b","
        yield from _array(row) if rows.ndim > 1 else _string(row)


def _string(item: str | bytes) -> Iterator[bytes]:
    yield b'"'
    for at in range(0, len(item), _PIECE_TEXT):
        part = item[at : at + _PIECE_TEXT]
        yield orjson.dumps(part)[1:-1] if isinstance(part, str) else base64.b64encode(part)
    yield b'"'


def _numbers(array: Array) -> bytes:
    text = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return text
    # orjson writes null for whatever is not finite.
    names = tuple(
        b'"Infinity"' if value > 0 else b'"-Infinity"' if value < 0 else b'"NaN"'
        for value in array[~np.isfinite(array)].tolist()
    )
    return text.replace(b"null", b"%b") % names


async def joined_with(pieces: list[bytes], fields: dict[str, Any]) -> bytes:
    """Joins the pieces of an object that has members, and adds a few `fields` at its end."""
    ending = b"," + orjson.dumps(fields)[1:] if fields else b"}"
    return await joined([*pieces[:-1], pieces[-1][:-1], ending])


async def joined(pieces: Sequence[bytes | memoryview]) -> bytes:
    if sum(map(len, pieces)) < _LONG_JOIN:
        return b"".join(pieces)
    return await asyncio.to_thread(b"".join, pieces)  # Python copies so much without the GIL.
