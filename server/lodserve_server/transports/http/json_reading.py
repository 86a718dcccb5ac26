"""Reads a request's JSON in pieces, so that the event loop runs between them.

A parser holds the GIL for its whole run, even on a thread, and its objects take ten times their
text. So a long list or object is cut at its commas, the parser gets one piece at a time, and the
piece's numbers are packed into an array before the next is read.
"""

import asyncio
import re
import struct
from codecs import BOM_UTF8
from typing import Any

import numpy as np
import orjson

from lodserve_kernels.limits import Limits
from lodserve_proto.dtypes import Array, as_array, joined
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.calls.exchange import Claim
from lodserve_server.json_tensors import MOST_DEPTH, NOT_FINITE, flattened, parse_json, too_deep

PIECE = 1 << 16
_FEWEST_PACKED = 128
_OBJECT_BYTES = 100  # A short string, or a small list, with the reference to it.
# Names, shapes and attributes are objects too, and should not count against the strings.
_SPARE_OBJECTS = 1 << 16

_SPACE = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'"(?:[^"\\]|\\.)*"')
_SCALAR = re.compile(rb"[^\s,\]}]*")
# A match never ends inside an escape, or between the halves of a surrogate pair.
_CHARACTERS = re.compile(rb'(?:[^"\\]+|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u])*')
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


async def read_json(text: bytes, limits: Limits, claim: Claim, end: int | None = None) -> Any:
    """Parses `text[:end]`. A regular list of 128 numbers or more comes as an array.

    `json_tensors.from_json` takes such arrays. A text of one piece is read without a pause.
    """
    end = len(text) if end is None else min(end, len(text))
    return await _Reader(text, end, limits, claim).document()


class _Reader:
    def __init__(self, text: bytes, end: int, limits: Limits, claim: Claim) -> None:
        self._text, self._end, self._limits, self._claim = text, end, limits, claim
        self._at = len(BOM_UTF8) if text.startswith(BOM_UTF8) else 0
        self._values = self._objects = self._keys = self._unclaimed = 0

    async def document(self) -> Any:
        if self._end <= PIECE:
            return self._parse(self._text[self._at : self._end], 0)
        value = await self._value(0)
        if await self._next():
            raise self._unexpected()
        return value

    async def _value(self, depth: int) -> Any:
        first = await self._next()
        if first == b'"':
            return await self._string()
        if first not in (b"[", b"{"):
            return self._parse(self._match(_SCALAR), depth)
        if depth == MOST_DEPTH:
            raise too_deep()
        if first == b"[":
            return await self._list(await self._parts(b"[", b"]", depth))
        members: dict[str, Any] = {}
        for part in await self._parts(b"{", b"}", depth):
            if repeated := members.keys() & part.keys():
                raise self._invalid(f"the key {shown(repeated.pop())} appears twice")
            members |= part
        return members

    async def _parts(self, opener: bytes, closer: bytes, depth: int) -> list[Any]:
        """Reads a list or an object as several shorter ones."""
        parts: list[Any] = []
        self._at += 1
        follower = await self._next()
        while follower != closer:
            await asyncio.sleep(0)
            if await self._next() in (b",", b"]", b"}", b""):
                raise self._unexpected()
            piece = self._text[self._at : min(self._at + PIECE, self._end)]
            if size := _whole_items(piece):
                parts.append(self._parse(opener + piece[:size] + closer, depth))
                self._at += size
            elif opener == b"[":
                item = await self._value(depth + 1)
                parts.append(item[None] if isinstance(item, np.ndarray) else [item])
            else:
                key = self._parse(self._match(_KEY), depth)
                await self._skip(b":")
                parts.append({key: await self._value(depth + 1)})
            if (follower := await self._next()) != closer:
                await self._skip(b",")
        self._at += 1
        return parts

    async def _list(self, parts: list[Any]) -> list[Any] | Array:
        if any(isinstance(part, np.ndarray) for part in parts):
            arrays: list[Any] = []
            for part in parts:
                arrays.append(_numbers(*flattened(part)) if type(part) is list else part)
                await asyncio.sleep(0)
            forms = {None if a is None else (a.shape[1:], a.dtype == bool) for a in arrays}
            if len(forms) == 1:
                return await asyncio.to_thread(joined, arrays)  # NumPy copies without the GIL.
        self._count(objects=sum(len(part) for part in parts if type(part) is not list))
        items: list[Any] = []
        for part in parts:
            items += part.tolist() if type(part) is not list and part.ndim == 1 else list(part)
        return items

    async def _string(self) -> str:
        parts = []
        self._at += 1
        while not self._text.startswith(b'"', self._at, self._end):
            await asyncio.sleep(0)
            start = self._at
            self._match(_CHARACTERS)
            while start < self._at < self._end and self._text[self._at] & 0xC0 == 0x80:
                self._at -= 1  # A character of UTF-8 must stay whole.
            if self._at == start:
                raise self._unexpected()
            parts.append(self._parse(b'"%b"' % self._text[start : self._at], 0))
        self._at += 1
        # One wide character makes Python store each of the others in four bytes too.
        self._claim(sum(map(len, parts)) * (1 if all(map(str.isascii, parts)) else 4))
        return "".join(parts)

    def _parse(self, piece: bytes, depth: int) -> Any:
        self._keys = 0
        try:
            value = self._packed(orjson.loads(piece), depth)
            # orjson keeps the last of repeated keys silently, which leaves a colon over.
            if piece.count(b":") > self._keys > 0:
                self._parse_slowly(piece)
        except orjson.JSONDecodeError:
            value = self._packed(self._parse_slowly(piece), depth)
        self._count()
        return value

    def _parse_slowly(self, piece: bytes) -> Any:
        """Python's parser explains mistakes, and takes the bare NaN that Python's clients send."""
        try:
            value = parse_json(piece)
            orjson.dumps(value)  # This refuses lone surrogates, and integers beyond 64 bits.
        except orjson.JSONEncodeError as error:
            raise self._invalid(str(error)) from None
        except InvalidArgumentError as error:
            raise error.within(f"after byte {self._at}") if self._end > PIECE else error from None
        return value

    def _packed(self, value: Any, depth: int) -> Any:
        """Replaces the long lists of numbers in `value` with arrays, and counts what it holds."""
        self._objects += 1
        self._unclaimed += _OBJECT_BYTES
        if type(value) is str:
            self._unclaimed += len(value) * (1 if value.isascii() else 4)
        if type(value) not in (dict, list):
            return value
        if depth >= MOST_DEPTH:
            raise too_deep()
        if type(value) is dict:
            self._keys += len(value)
            self._unclaimed += sum(map(len, value)) + _OBJECT_BYTES * len(value)
            return {key: self._packed(item, depth + 1) for key, item in value.items()}
        shape, items, types = flattened(value)
        if depth + len(shape) > MOST_DEPTH:
            raise too_deep()
        # Strings alone are text, even if each of them reads "NaN".
        is_long = len(items) >= _FEWEST_PACKED and types != {str}
        if is_long and (array := _numbers(shape, items, types)) is not None:
            self._values += array.size
            self._unclaimed += 2 * array.nbytes  # Joining the pieces copies them.
            return array
        return [self._packed(item, depth + 1) for item in value]

    def _count(self, objects: int = 0) -> None:
        self._objects += objects
        if self._values > self._limits.max_values:
            raise self._limits.refusal("max_values", "the request's JSON holds too many numbers")
        if self._objects > self._limits.max_strings + _SPARE_OBJECTS:
            problem = "the request's JSON holds too many strings, objects and uneven lists"
            raise self._limits.refusal("max_strings", problem)
        self._claim(self._unclaimed + objects * _OBJECT_BYTES)
        self._unclaimed = 0

    async def _next(self) -> bytes:
        """Skips white space, and returns the byte after it, if any."""
        while len(self._match(_SPACE)) == PIECE:
            await asyncio.sleep(0)
        return self._text[self._at : min(self._at + 1, self._end)]

    async def _skip(self, mark: bytes) -> None:
        if await self._next() != mark:
            raise self._unexpected()
        self._at += 1

    def _match(self, pattern: re.Pattern[bytes]) -> bytes:
        match = pattern.match(self._text, self._at, min(self._at + PIECE, self._end))
        if match is None:
            raise self._unexpected()
        self._at = match.end()
        return match[0]

    def _unexpected(self) -> InvalidArgumentError:
        rest = self._text[self._at : min(self._at + 20, self._end)].decode(errors="replace")
        problem = f"found {shown(rest)} at byte {self._at}" if rest else "it ends too soon"
        return self._invalid(problem)

    def _invalid(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"not valid JSON: {problem}")


def _whole_items(piece: bytes) -> int:
    """The length of the complete items or members with which `piece` begins."""
    if not any(mark in piece for mark in b'"[]{}'):
        return max(piece.rfind(b","), 0)
    codes = np.frombuffer(piece.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    is_outside = ~np.logical_xor.accumulate(codes == ord('"'))
    depths = np.cumsum(_DEPTH_CHANGE.take(codes) * is_outside, dtype=np.int32)
    if depths.min() < 0:
        return int(np.argmax(depths < 0))
    commas = np.flatnonzero((codes == ord(",")) & is_outside & (depths == 0))
    return int(commas[-1]) if commas.size else 0


def _numbers(shape: list[int], items: list[Any], types: set[type]) -> Array | None:
    if str in types and types <= {int, float, str}:
        items = [NOT_FINITE.get(item, item) for item in items]
        types = set(map(type, items))
    if types == {float}:
        # struct converts floats twice as fast as NumPy.
        return np.ndarray(shape, np.float64, struct.pack(f"{len(items)}d", *items))
    return as_array(items).reshape(shape) if types <= {int, float} or types == {bool} else None
