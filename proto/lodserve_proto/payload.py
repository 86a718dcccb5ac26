"""A tensor's elements on the wire, as raw bytes or a list of values, whatever the protocol."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodserve_proto.dtypes import NUMPY_DTYPES, TEXT_DTYPES, Array, convert
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

_MAX_RANK = 32  # NumPy 1 allows no more dimensions.
_LENGTH = struct.Struct("<I")
_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64}


def checked_shape(dimensions: Sequence[int]) -> tuple[int, ...]:
    if len(dimensions) > _MAX_RANK:
        raise InvalidArgumentError(f"rank {len(dimensions)} is above the most allowed, {_MAX_RANK}")
    shape = tuple(dimensions[:])
    if shape and min(shape) < 0:
        raise InvalidArgumentError(f"shape {list(shape)} has a negative dimension")
    # NumPy refuses even an empty array if its other dimensions overflow.
    if math.prod(filter(None, shape)) >= 1 << 59:
        raise InvalidArgumentError(f"shape {list(shape)} overflows: it has too many elements")
    return shape


def from_raw(
    raw: bytes | memoryview,
    dtype: str,
    shape: tuple[int, ...],
    count_strings: Callable[[int], None] | None = None,
) -> Array:
    """Decodes raw data. Numbers come back as a read-only view of `raw` that may be unaligned.

    For text, `count_strings` is first told how many elements will be built, and may refuse.
    """
    numeric = NUMPY_DTYPES.get(dtype)
    if numeric is None:
        if count_strings:
            count_strings(min(math.prod(shape), len(raw) // _LENGTH.size))
        return from_values(_unpack_text(raw, dtype, math.prod(shape)), dtype, shape)
    expected = math.prod(shape) * numeric.itemsize
    if len(raw) != expected:
        raise InvalidArgumentError(
            f"the data has {len(raw)} bytes, but {dtype} of shape {list(shape)} takes {expected}"
        )
    return np.ndarray(shape, numeric, raw)


def from_values(values: Sequence[Any], dtype: str, shape: tuple[int, ...]) -> Array:
    if len(values) != math.prod(shape):
        raise InvalidArgumentError(
            f"the data has {len(values)} values, but shape {list(shape)} takes {math.prod(shape)}"
        )
    if dtype not in NUMPY_DTYPES:
        return np.array(values[:], TEXT_DTYPES[dtype]).reshape(shape)
    return convert(np.array(values, _WIDEST[NUMPY_DTYPES[dtype].kind]), dtype).reshape(shape)


def pack_text(array: Array) -> bytes:
    pieces = []
    for item in array.flat:
        try:
            encoded = item.encode() if isinstance(item, str) else item
        except UnicodeEncodeError:
            raise InvalidArgumentError(f"{shown(item)} is not valid Unicode") from None
        pieces += [_LENGTH.pack(len(encoded)), encoded]
    return b"".join(pieces)


def decoded_text(element: bytes | memoryview, index: int) -> str:
    try:
        return str(element, "utf-8")
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"element {index} is not valid UTF-8") from None


def _unpack_text(raw: bytes | memoryview, dtype: str, count: int) -> list[bytes] | list[str]:
    items: list[Any] = []
    end = 0
    while end < len(raw) and len(items) < count:
        start = end + _LENGTH.size
        end = start + (_LENGTH.unpack_from(raw, end)[0] if start <= len(raw) else 0)
        if end > len(raw):
            raise InvalidArgumentError(f"element {len(items)} runs past the end of the data")
        item = raw[start:end]
        items.append(decoded_text(item, len(items)) if dtype == "string" else bytes(item))
    if end < len(raw):
        raise InvalidArgumentError(
            f"the data has {len(raw) - end} bytes after its {count} elements"
        )
    return items
