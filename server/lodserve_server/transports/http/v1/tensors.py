"""Turns a file, a text or a JSON value into the tensors of one input."""

import asyncio
import io
import math
import re
from typing import Any

import numpy as np
from numpy.lib import format as npy

from lodserve_kernels.limits import Limits
from lodserve_proto.codec import DTYPE_NAMES
from lodserve_proto.dtypes import NUMPY_DTYPES, TEXT_DTYPES, Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_proto.v1.target_pb2 import SlotSpec
from lodserve_proto.wording import shown
from lodserve_server.calls.exchange import Claim
from lodserve_server.json_tensors import from_json
from lodserve_server.transports.counting import COUNTERS
from lodserve_server.transports.http.base64_reading import read_base64, read_base64_array
from lodserve_server.transports.http.forms import SHAPE_HEADER, Field
from lodserve_server.transports.http.json_reading import read_json
from lodserve_server.transports.http.json_writing import written_values
from lodserve_server.transports.slots import is_for

_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1000}[\[{]")
# No image file begins like this.
_BASE64_START = re.compile(rb"data:|[A-Za-z0-9+/]{32}")
_SHAPE = re.compile(r"\[?\s*\d{1,12}(?:\s*,\s*\d{1,12}){0,31}\s*\]?")


def is_json(data: bytes) -> bool:
    return bool(_JSON_START.match(data))


def takes_images(slot: SlotSpec) -> bool:
    return {DTYPE_NAMES[code] for code in slot.dtypes} == {"bytes", "uint8"}


class TensorReader:
    """Reads the tensors of one request, and limits how many values they have in all."""

    def __init__(self, limits: Limits, claim: Claim) -> None:
        self._limits, self._claim = limits, claim
        self._tensors = self._values = self._strings = 0

    async def of_field(self, field: Field, slot: SlotSpec) -> list[Tensor]:
        data, is_image = field.data, takes_images(slot)
        if field.shape is not None:
            return [Tensor(_raw_array(data, field.shape, slot))]
        if is_for("bytes", slot) and field.is_file and not is_image:
            return [_scalar(data)]
        takes_numbers = is_image or not (is_for("bytes", slot) or is_for("string", slot))
        if takes_numbers and data.startswith(npy.MAGIC_PREFIX):
            return [Tensor(_npy_array(data))]
        if is_for("string", slot) and (field.is_file or not is_json(data)):
            return [_scalar(self._text(data))]
        if is_image and _BASE64_START.match(data):
            return [_scalar(await read_base64(self._text(data), self._claim))]
        if is_for("bytes", slot) and not is_json(data):
            return [_scalar(data)]
        if b"\0" in data[:1024]:
            raise InvalidArgumentError(
                f"takes JSON, a .npy file, or raw elements with the header {SHAPE_HEADER}"
            )
        return await self.of_json(await read_json(data, self._limits, self._claim), slot)

    async def of_json(self, value: Any, slot: SlotSpec) -> list[Tensor]:
        is_several = type(value) is list and any(type(item) is dict for item in value)
        items = value if is_several else [value]
        self._tensors += len(items)
        if self._tensors > self._limits.max_tensors:
            raise self._limits.refusal(*COUNTERS["inputs"])
        tensors = []
        for item in items:
            tensors.append(await self._tensor(item, slot))
            if is_several:
                await asyncio.sleep(0)
        return tensors

    async def _tensor(self, value: Any, slot: SlotSpec) -> Tensor:
        fields = value if type(value) is dict else {"data": value}
        if isinstance(lod := fields.get("lod"), list | np.ndarray) and len(lod):
            if np.isscalar(lod[0]):
                fields["lod"] = [lod]
            elif len(lod) > self._limits.max_lod_depth:
                raise self._limits.refusal(*COUNTERS["lod"])
        # Base64 is read as text first, so that it can be decoded in pieces.
        is_base64 = type(dtype := fields.get("dtype")) is str and dtype == "bytes"
        tensor = from_json(fields | {"dtype": "string"} if is_base64 else fields)
        self._count(tensor)
        if dtype_name(tensor.data) != "string":
            return tensor
        if not is_base64 and (dtype or is_for("string", slot) or not is_for("bytes", slot)):
            return tensor
        return trusted_tensor(await read_base64_array(tensor.data, self._claim), tensor.lod)

    def _count(self, tensor: Tensor) -> None:
        self._values += sum(map(len, tensor.lod))
        if tensor.data.dtype == object or not tensor.data.size:
            self._strings += written_values(tensor.data.shape)  # Empty rows may become a LoD.
        else:
            self._values += tensor.data.size
        if self._values > self._limits.max_values:
            raise self._limits.refusal(*COUNTERS["values"])
        if self._strings > self._limits.max_strings:
            raise self._limits.refusal(*COUNTERS["strings"])

    def _text(self, data: bytes) -> str:
        self._claim(len(data) * (1 if data.isascii() else 4))
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(f"takes text, but byte {error.start} is not UTF-8") from None


def _scalar(item: str | bytes) -> Tensor:
    array = np.empty((), TEXT_DTYPES["string" if isinstance(item, str) else "bytes"])
    array[()] = item
    return trusted_tensor(array)


def _raw_array(data: bytes, shape: str, slot: SlotSpec) -> Array:
    if not _SHAPE.fullmatch(shape := str(shape).strip()):
        raise InvalidArgumentError(
            f"{SHAPE_HEADER} must be sizes such as 720,1280,3, not {shown(shape)}"
        )
    names = [name for code in slot.dtypes if (name := DTYPE_NAMES[code]) in NUMPY_DTYPES]
    if not names:
        raise InvalidArgumentError(f"takes no numbers, so {SHAPE_HEADER} does not apply")
    dtype = NUMPY_DTYPES["float32" if "float32" in names else names[0]]
    return _viewed(data, 0, [*map(int, re.findall(r"\d+", shape))], dtype)


def _npy_array(data: bytes) -> Array:
    """Unlike `np.load`, this allocates nothing on the header's word."""
    file = io.BytesIO(data)
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    # NumPy's header parser raises many kinds of exception.
    except Exception as error:
        raise InvalidArgumentError(f"not a valid .npy file: {shown(str(error))}") from None
    if dtype.kind not in "biuf":
        raise InvalidArgumentError(f"a .npy file must hold numbers, not {shown(str(dtype))}")
    array = _viewed(data, file.tell(), list(shape[::-1] if is_fortran else shape), dtype)
    return array.T if is_fortran else array


def _viewed(data: bytes, start: int, shape: list[int], dtype: np.dtype[Any]) -> Array:
    needed = math.prod(shape) * dtype.itemsize
    if len(data) - start != needed:
        raise InvalidArgumentError(
            f"{dtype.name} of shape {shown(shape)} takes {shown(needed)} bytes, "
            f"but there are {len(data) - start}"
        )
    try:
        array = np.frombuffer(memoryview(data)[start:], dtype).reshape(shape)
    except (ValueError, TypeError):
        raise InvalidArgumentError(f"no array can have the shape {shown(shape)}") from None
    if dtype.kind == "b":
        return array.view(np.uint8).astype(bool)  # A kernel expects only 0 and 1.
    return array if array.flags.aligned else array.copy()
