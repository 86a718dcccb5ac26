"""The element types of a tensor, and the conversion of what callers hold into arrays of them.

Numbers are NumPy's types in native byte order. Bytes and strings are object arrays, since
NumPy's own fixed-width types drop trailing zero bytes.
"""

from collections.abc import Callable
from io import BytesIO
from mmap import mmap
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

Array: TypeAlias = NDArray[Any]

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "float32", "float64")
NUMERIC = ("bool", *INTEGERS, *FLOATS)
TEXT = ("bytes", "string")

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in NUMERIC}
# An empty object array has no element to tell strings from bytes, so its dtype carries a mark.
TEXT_DTYPES: dict[str, np.dtype[Any]] = {
    "bytes": np.dtype(object),
    "string": np.dtype(object, metadata={"is_string": True}),
}

# Looking a name up here is faster than `dtype.name`, which takes microseconds.
_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
_EXACT_IN_FLOAT64 = 2.0**53
_NUMBERS = (int, float, np.number, np.bool_)
_TEXTS = (bytes, bytearray, BytesIO, str)


def dtype_name(array: Array) -> str:
    """One of NUMERIC or TEXT, for an array that `as_array` returned."""
    name = _NAMES.get(array.dtype)
    if name is not None:
        return name
    is_string = isinstance(array.flat[0], str) if array.size else array.dtype.metadata
    return "string" if is_string else "bytes"


def as_array(value: object) -> Array:
    """Converts `value` to a C-contiguous array in native byte order, copying only if needed."""
    if type(value) is np.ndarray and value.dtype in _NAMES and value.flags.c_contiguous:
        return value
    if isinstance(value, _TEXTS):
        value = [value]
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise InvalidArgumentError("has masked elements; give them a value with .filled(...)")
    if _holds_text(value):
        return _as_text(np.array(_with_plain_bytes(value), dtype=object))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InvalidArgumentError(
            "the rows differ in length; give ragged data as Tensor.from_sequences([...]), "
            "or flat with a LoD"
        ) from error
    if array.dtype.kind in "OSUT" and array.size == 0:
        is_string = array.dtype.kind in "UT" or array.dtype.metadata
        return np.empty(array.shape, TEXT_DTYPES["string" if is_string else "bytes"])
    if array.dtype.kind in "OSUT":
        # This starts again from `value`, since NumPy has made strings of any numbers among strings.
        return _from_objects(np.array(value, dtype=object, order="C"))
    if isinstance(value, list | tuple):
        array = _with_exact_integers(array, lambda: np.array(value, dtype=object))
    native = array.dtype.newbyteorder("=")
    if native not in _NAMES:
        raise InvalidArgumentError(f"dtype {array.dtype} is not supported")
    return array.astype(native, order="C", copy=False)


def convert(array: Array, dtype: str) -> Array:
    """Converts numbers to `dtype`, or refuses: floats never become integers, and nothing wraps."""
    wanted = NUMPY_DTYPES[dtype]
    if array.size == 0:
        return np.empty(array.shape, wanted)
    if array.dtype.kind not in {"f": "fiu", "i": "iu", "u": "iu", "b": "b"}[wanted.kind]:
        raise InvalidArgumentError(f"has dtype {dtype_name(array)}, but must be {dtype}")
    if wanted.kind in "iu" and not np.can_cast(array.dtype, wanted):
        limits = np.iinfo(wanted)
        for value in (int(array.min()), int(array.max())):
            if not limits.min <= value <= limits.max:
                raise InvalidArgumentError(f"holds {value}, which is out of range for {dtype}")
    try:
        with np.errstate(all="ignore", over="raise"):
            return array.astype(wanted, copy=False)
    except FloatingPointError:
        finite = array[np.isfinite(array)].astype(np.float64)
        largest = finite[np.abs(finite).argmax()]
        raise InvalidArgumentError(f"holds {largest}, which is out of range for {dtype}") from None


def changed_by(given: Array, converted: Array) -> Array:
    """Where the conversion of `given` to floats has rounded a value."""
    if given.dtype.kind == "f":
        changed: Array = (converted != given) & (given == given)
    else:
        # NumPy compares integers with floats as float64, which would round them too.
        too_large = converted >= np.float64(np.iinfo(given.dtype).max + 1)
        with np.errstate(invalid="ignore"):
            changed = too_large | (converted.astype(given.dtype) != given)
    return changed


def joined(arrays: list[Array]) -> Array:
    """`np.concatenate`, but no integer is rounded to find a common dtype."""
    array = np.concatenate(arrays)
    if len({part.dtype for part in arrays}) == 1:
        return array
    return _with_exact_integers(array, lambda: np.concatenate(arrays, dtype=object))


def _with_exact_integers(array: Array, originals: Callable[[], Array]) -> Array:
    """NumPy makes float64 of a mix of integers and floats, or of signed and unsigned integers."""
    if array.dtype != np.float64 or not (large := abs(array) >= _EXACT_IN_FLOAT64).any():
        return array
    items = originals()
    for item in items[large]:
        if isinstance(item, int | np.integer) and int(item) != float(item):
            if all(isinstance(each, int | np.integer) for each in items.flat):
                whole = [int(each) for each in items.flat]
                for dtype in (np.int64, np.uint64):
                    if np.iinfo(dtype).min <= min(whole) and max(whole) <= np.iinfo(dtype).max:
                        return np.array(whole, dtype).reshape(array.shape)
            raise InvalidArgumentError(
                f"holds {item}, which no dtype can hold exactly together with the other values"
            )
    return array


def _holds_text(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, _TEXTS)


def _with_plain_bytes(value: object) -> object:
    """NumPy would take any buffer but `bytes` for a row of numbers."""
    if isinstance(value, list | tuple):
        return [v if type(v) in (str, bytes) else _with_plain_bytes(v) for v in value]
    if isinstance(value, BytesIO):
        return value.getvalue()
    return bytes(value) if isinstance(value, bytearray | memoryview | mmap) else value


def _from_objects(array: Array) -> Array:
    """Converts an object array to numbers or to text. A table's mixed columns give such arrays."""
    if not isinstance(array.flat[0], _NUMBERS):
        return _as_text(array)
    for item in array.flat:
        if not isinstance(item, _NUMBERS) or np.asarray(item).dtype not in _NAMES:
            raise _odd_element(item)
    return _with_exact_integers(np.array(array.tolist()), lambda: array)


def _odd_element(item: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"holds {shown(item)}; elements must be all numbers of at most 64 bits, "
        "all bytes or all strings"
    )


def _as_text(array: Array) -> Array:
    items = array.reshape(-1)
    is_string = items.size > 0 and isinstance(items[0], str)
    for index, item in enumerate(items):
        if not isinstance(item, str if is_string else bytes | bytearray):
            raise _odd_element(item)
        items[index] = str(item) if isinstance(item, str) else bytes(item)
    return items.reshape(array.shape).view(TEXT_DTYPES["string" if is_string else "bytes"])
