"""Tensors as JSON: a nested list, or an object with `data` and any of `dtype`, `shape`, `lod`."""

import base64
import json
import math
import re
from collections import Counter
from contextlib import suppress
from itertools import chain
from operator import countOf
from typing import Any

import numpy as np

from lodserve_proto.dtypes import NUMERIC, TEXT, TEXT_DTYPES, Array, as_array, convert, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import checked_lod, offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_proto.wording import shown, unknown_name

_FIELDS = ("dtype", "shape", "lod", "data")
# NumPy iterates over no more dimensions.
MOST_DEPTH = 32
_TYPES: dict[str, tuple[type, ...]] = {"O": (str,), "b": (bool,), "f": (int, float)}

# These values are written as strings, because strict JSON readers refuse a bare NaN or Infinity.
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def parse_json(text: str | bytes) -> Any:
    """Bytes may be UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"not valid JSON: {error}; {_hint(error)}") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise InvalidArgumentError(f"not valid JSON: {error}") from None


def is_tensor_object(value: object) -> bool:
    return isinstance(value, dict) and "data" in value and not isinstance(value["data"], dict)


def to_json(tensor: Tensor) -> dict[str, Any]:
    data, dtype = tensor.data, dtype_name(tensor.data)
    items = data.astype(object)
    if dtype == "bytes":
        items.reshape(-1)[:] = [base64.b64encode(item).decode() for item in data.flat]
    elif data.dtype.kind == "f":
        items[np.isnan(data)] = "NaN"
        items[data == math.inf] = "Infinity"
        items[data == -math.inf] = "-Infinity"
    lod = [level.tolist() for level in tensor.lod]
    return {"dtype": dtype, "shape": list(data.shape), "lod": lod, "data": items.tolist()}


def from_json(value: Any) -> Tensor:
    """An array may stand for any list of numbers in `value`."""
    fields = value if isinstance(value, dict) else {"data": value}
    for name in fields:
        if name not in _FIELDS:
            raise InvalidArgumentError(unknown_name("field", name, _FIELDS))
    if "data" not in fields:
        raise InvalidArgumentError("the field data is missing")
    if not isinstance(fields.get("dtype", ""), str | None):
        raise InvalidArgumentError(unknown_name("dtype", fields["dtype"], (*NUMERIC, *TEXT)))
    is_bare = not fields.keys() & {"shape", "lod"} and fields.get("dtype", "string") == "string"
    if is_bare and not _begins_with_text(fields["data"]):
        ragged = nested_strings(fields["data"])
        if ragged is not None and _is_ragged(ragged):
            return ragged
    data = _as_typed(fields["data"], fields.get("dtype"))
    if "shape" in fields:
        data = _reshaped(data, fields["shape"])
    lod = fields.get("lod")
    return trusted_tensor(data, () if lod is None else checked_lod(lod, data.shape))


def nested_strings(items: Any) -> Tensor | None:
    """Flattens nested lists of strings, with a LoD level for each depth. Other input gives None."""
    if not isinstance(items, list):
        return None
    lengths: list[list[int]] = []
    while items and len(lengths) < MOST_DEPTH and all(isinstance(item, list) for item in items):
        lengths.append([len(item) for item in items])
        items = [inner for item in items for inner in item]
    if not all(isinstance(item, str) for item in items):
        return None
    return Tensor(np.array(items, object), [offsets_of(level) for level in lengths])


def flattened(nested: Any) -> tuple[list[int], list[Any], set[type]]:
    """The shape of nested lists as far as they are regular, the items there, and their types."""
    shape: list[int] = []
    items = [nested]
    while (types := _types(items)) == {list} and len(set(map(len, items))) == 1:
        if len(shape) == MOST_DEPTH:
            raise too_deep()
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    return shape, items, types


def too_deep() -> InvalidArgumentError:
    return InvalidArgumentError(f"the JSON is nested more than {MOST_DEPTH} deep")


def _types(items: list[Any]) -> set[type]:
    # The items usually share one type, and counting it takes half as long as building a set.
    if items and countOf(map(type, items), first := type(items[0])) == len(items):
        return {first}
    return set(map(type, items))


def _hint(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].partition("\n")[0]
    if not error.doc.strip():
        return "it is empty"
    if re.match(r",\s*[]}]", before[-1:] + rest) or re.match(r",\s*[]}]", error.doc[error.pos :]):
        return "remove the comma after the last item"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if rest.startswith(("'", "\u201c", "\u2018")):
        return "use straight double quotes"
    return f"found {shown(rest)}" if rest else "it ends too soon"


def _begins_with_text(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and isinstance(items[0], str)


def _is_ragged(tensor: Tensor) -> bool:
    return any(len(set(np.diff(level).tolist())) > 1 for level in tensor.lod)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {shown(key)} appears {count} times")
    return dict(pairs)


def _as_typed(nested: Any, dtype: Any) -> Array:
    if dtype is not None and dtype not in (*NUMERIC, *TEXT):
        raise InvalidArgumentError(unknown_name("dtype", dtype, (*NUMERIC, *TEXT)))
    if isinstance(nested, np.ndarray):
        return _converted(nested, dtype)
    shape, items, types = flattened(nested)
    if list in types and str in types:
        raise InvalidArgumentError("strings and lists are mixed; nest every string equally deep")
    if list in types or np.ndarray in types:
        raise InvalidArgumentError("the rows differ in length; give ragged data flat, with a LoD")
    if dtype is None:
        if not (types <= {int, float} or types in ({bool}, {str})):
            found = {type(item): item for item in items}.values()
            raise InvalidArgumentError(
                f"holds {' and '.join(map(shown, found))}; "
                "elements must be all numbers, all strings or all true and false"
            )
        if types == {str}:
            return _from_items(items, "string", "O").reshape(shape)
        return as_array(items).reshape(shape)
    kind = "O" if dtype in TEXT else np.dtype(dtype).kind
    if kind == "f" and str in types:
        items = [NOT_FINITE.get(item, item) if type(item) is str else item for item in items]
        types = set(map(type, items))
    allowed = set(_TYPES.get(kind, (int,)))
    if not types <= allowed:
        raise _misfit(next(item for item in items if type(item) not in allowed), dtype)
    return _from_items(items, dtype, kind).reshape(shape)


def _converted(data: Array, dtype: str | None) -> Array:
    if dtype is None:
        return data
    if dtype in TEXT:
        raise _misfit(data.item(0), dtype)
    return convert(data, dtype)


def _misfit(item: object, dtype: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"holds {shown(item)}, which is not of dtype {dtype}")


def _from_items(items: list[Any], dtype: str, kind: str) -> Array:
    if kind in "iu":
        limits = np.iinfo(dtype)
        for item in (min(items, default=0), max(items, default=0)):
            if not limits.min <= item <= limits.max:
                raise InvalidArgumentError(f"holds {item}, which is out of range for {dtype}")
    try:
        if dtype == "bytes":
            items = [base64.b64decode(item, validate=True) for item in items]
        if kind == "f":
            return convert(np.array(items, np.float64), dtype)
        return np.array(items, TEXT_DTYPES.get(dtype, dtype))
    except (ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"does not hold {dtype} values: {error}") from None


def _reshaped(data: Array, shape: Any) -> Array:
    is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    # Flat data may take any shape; nested data already has one.
    if is_shape and (data.ndim <= 1 or data.size == 0 or list(data.shape) == shape):
        with suppress(ValueError, OverflowError):
            return data.reshape(shape)
    raise InvalidArgumentError(f"shape {shown(shape)} does not fit data of {list(data.shape)}")
