"""Finds a model's weight files, and checks what OpenVINO would read without checking."""

import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from lodserve_server.runtimes import onnx_files
from lodserve_server.runtimes.model import unusable

_WEIGHTS = {".xml": ".bin", ".pdmodel": ".pdiparams"}
_MOST_WEIGHTS_IN_BYTE = 4
# These are field numbers in Paddle's framework.proto.
_BLOCKS, _VARIABLES, _NAME, _TYPE, _PERSISTABLE = 1, 3, 1, 2, 3
_DENSE_TENSOR, _TENSOR, _DATA_TYPE, _DIMS = 3, 1, 1, 2
# The keys are members of its VarType.Type.
_PADDLE_BYTES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2, 23: 8, 24: 16}
# A stored tensor starts with a version, its LoD levels, a version and its description's size.
_PADDLE_HEADER = struct.Struct("<IQII")


def weight_files(path: Path) -> list[Path]:
    if (suffix := path.suffix.lower()) in _WEIGHTS:
        return [path.with_suffix(_WEIGHTS[suffix])]
    return onnx_files.weight_files(path) if suffix == ".onnx" else []


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *weight_files(path)) if file.is_file())


def widened_bytes(path: Path) -> int:
    """The size of the model once all its weights are float32."""
    stored, suffix = stored_bytes(path), path.suffix.lower()
    if suffix == ".onnx":
        messages = onnx_files.read_outline(path).walk()
        count = sum(math.prod(each.tensor.dims) for each in messages if each.tensor)
    elif suffix == ".xml":
        count = sum(constant.elements for constant in _ir_constants(path))
    else:
        # A .tflite file may hold a weight in each byte. Paddle stores quantised ones as floats.
        count = stored if suffix == ".tflite" else 0
    # A damaged file may claim more weights than there are.
    return max(stored, 4 * min(count, _MOST_WEIGHTS_IN_BYTE * stored))


def check_files(path: Path) -> None:
    """OpenVINO takes any weight file that is long enough, and then gives wrong answers."""
    check = {".xml": _check_ir, ".pdmodel": _check_paddle, ".tflite": _check_tflite}
    try:
        check.get(path.suffix.lower(), weight_files)(path)
    except OSError as error:
        name = Path(error.filename or path).name
        which = "it" if name == path.name else f"its weight file {name!r}"
        is_missing = isinstance(error, FileNotFoundError)
        problem = "is missing" if is_missing else f"cannot be read: {error.strerror}"
        raise unusable(path, f"{which} {problem}") from None


def _check_tflite(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            raise unusable(path, "it is not in the TensorFlow Lite format")


class _Constant(NamedTuple):
    end: int  # In the weight file.
    elements: int


def _ir_constants(path: Path) -> list[_Constant]:
    try:
        return [
            _Constant(
                int(data.attrib["offset"]) + int(data.attrib["size"]),
                math.prod(int(size) for size in data.get("shape", "").split(",") if size),
            )
            for data in ElementTree.parse(path).iterfind(".//data[@offset][@size]")
        ]
    except OSError as error:
        raise unusable(path, error.strerror) from None
    except (ElementTree.ParseError, ValueError, LookupError):
        raise unusable(path, "it is cut short, or is not in OpenVINO's IR format") from None


def _check_ir(path: Path) -> None:
    needed = max((constant.end for constant in _ir_constants(path)), default=0)
    (weights,) = weight_files(path)
    if needed and (found := weights.stat().st_size) != needed:
        raise unusable(
            path, f"its weight file {weights.name!r} has {found} bytes, but must have {needed}"
        )


def _check_paddle(path: Path) -> None:
    try:
        tensors = dict(_paddle_weights(path.read_bytes()))
    except (DecodeError, TypeError, ValueError):
        raise unusable(path, "it is cut short, or is not a Paddle program") from None
    if not tensors:
        return
    (weights,) = weight_files(path)
    with weights.open("rb") as file:
        is_same = all(_skip_paddle_tensor(file, tensors[name]) for name in sorted(tensors))
        if not is_same or file.tell() != os.fstat(file.fileno()).st_size:
            raise unusable(
                path, f"its weight file {weights.name!r} is cut short, or belongs to another model"
            )


def _paddle_weights(program: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The name and the TensorDesc of each tensor that the weight file must hold."""
    if not (blocks := _values(program, _BLOCKS)):
        raise ValueError
    for variable in (each for block in blocks for each in _values(block, _VARIABLES)):
        if any(_values(variable, _PERSISTABLE)):
            (name,), (kind,) = _values(variable, _NAME), _values(variable, _TYPE)
            for dense in _values(kind, _DENSE_TENSOR):
                (description,) = _values(dense, _TENSOR)
                yield name, description


def _skip_paddle_tensor(file: BinaryIO, description: bytes) -> bool:
    """Tells whether the next tensor in the file is of that type and shape."""
    if len(header := file.read(_PADDLE_HEADER.size)) < _PADDLE_HEADER.size:
        return False
    *_, size = _PADDLE_HEADER.unpack(header)
    if size != len(description) or file.read(size) != description:
        return False
    element = sum(_PADDLE_BYTES.get(each, 0) for each in _values(description, _DATA_TYPE))
    file.seek(element * math.prod(_values(description, _DIMS)), os.SEEK_CUR)
    return True


def _values(message: bytes, number: int) -> list[Any]:
    """Parses a protobuf message without its schema."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
