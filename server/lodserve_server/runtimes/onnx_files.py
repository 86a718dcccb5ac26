"""Finds a model's tensors, in its own file and in its external weight files.

This reads protobuf's wire format itself, because the library would load all the weights.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.model import unusable

# These are the fields of onnx.proto that lead to tensors, by message type and field number.
_NESTED = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {
        5: "tensor",
        6: "graph",
        22: "sparse tensor",
        10: "tensor",
        11: "graph",
        23: "sparse tensor",
    },
    "sparse tensor": {1: "tensor", 2: "tensor"},
}
_INPUT, _OUTPUT, _OP_TYPE = 1, 2, 4
_FLOATS, _INTS, _STRINGS = 7, 8, 9
_ATTRIBUTE_LISTS = (_FLOATS, _INTS, _STRINGS)
_DIMS, _DATA_TYPE, _NAME, RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
_VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# The values are members of TensorProto.DataType.
_TYPES_BY_BITS = {
    2: (25, 26),
    4: (21, 22, 23),
    8: (2, 3, 9, 17, 18, 19, 20, 24),
    16: (4, 5, 10, 16),
    32: (1, 6, 12),
    64: (7, 11, 13, 14),
    128: (15,),
}
BITS = {data_type: bits for bits, types in _TYPES_BY_BITS.items() for data_type in types}


class FileRange(NamedTuple):
    path: Path
    start: int
    size: int


class Field(NamedTuple):
    """A protobuf field. Its tag is at `start`, and its value lies between `body` and `end`."""

    number: int
    start: int
    body: int
    end: int


@dataclass
class StoredTensor:
    """`kept` are the fields that an external tensor still needs once its data is inlined."""

    name: str = ""
    data_type: int = 0
    dims: list[int] = field(default_factory=list)
    external: FileRange | None = None
    kept: list[Field] = field(default_factory=list)


@dataclass
class Message:
    """Only a tensor has `tensor`, and only a node has `op_type`, `inputs` and `outputs`."""

    kind: str
    place: Field
    children: list["Message"] = field(default_factory=list)
    tensor: StoredTensor | None = None
    op_type: str = ""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def walk(self) -> Iterator["Message"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def weight_files(self) -> list[Path]:
        tensors = (message.tensor for message in self.walk() if message.tensor)
        return sorted({tensor.external.path for tensor in tensors if tensor.external})


def weight_files(path: Path) -> list[Path]:
    """The files that hold a model's external weights. Each path starts with `path.parent`."""
    return read_outline(path).weight_files()


def zipmap_keys(path: Path) -> list[list[str | int]]:
    """The keys of each ZipMap node, in the order of its input's columns."""
    nodes = [message for message in read_outline(path).walk() if message.kind == "node"]
    with path.open("rb") as file:
        return [keys for node in nodes if (keys := _Reader(path, file).zipmap_keys(node))]


def read_outline(path: Path) -> Message:
    """The model's messages that lead to tensors. A model in the ORT format shows none."""
    try:
        with path.open("rb") as file:
            whole = Field(0, 0, 0, os.fstat(file.fileno()).st_size)
            if file.read(8)[4:] == b"ORTM":
                return Message("ort model", whole)
            return _Reader(path, file).message("model", whole)
    except OSError as error:
        raise unusable(path, error.strerror) from None
    except (ValueError, RecursionError):
        raise unusable(path, "it is cut short, or is not in the ONNX format") from None


class _Reader:
    """Raises ValueError for bytes that are not protobuf."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file

    def message(self, kind: str, place: Field) -> Message:
        if kind == "tensor":
            return Message(kind, place, tensor=self._tensor(place))
        message = Message(kind, place)
        for inner in self._fields(place):
            if inner_kind := _NESTED[kind].get(inner.number):
                message.children.append(self.message(inner_kind, inner))
            elif kind == "node" and inner.number == _OP_TYPE:
                message.op_type = self._text(inner)
            elif kind == "node" and inner.number in (_INPUT, _OUTPUT):
                names = message.inputs if inner.number == _INPUT else message.outputs
                names.append(self._text(inner))
            elif kind == "attribute" and inner.number in _ATTRIBUTE_LISTS:
                # An attribute has one value, and a tree model's list has millions of fields.
                break
        return message

    def zipmap_keys(self, node: Message) -> list[str | int]:
        keys: list[str | int] = []
        if node.op_type == "ZipMap":
            for inner in (f for child in node.children for f in self._fields(child.place)):
                if inner.number == _STRINGS:
                    keys.append(self._text(inner))
                while inner.number == _INTS and self._file.tell() < inner.end:
                    keys.append(int.from_bytes(self._varint().to_bytes(8), signed=True))
        return keys

    def _tensor(self, place: Field) -> StoredTensor:
        tensor, entries, is_external = StoredTensor(), {}, False
        for inner in self._fields(place):
            if inner.number == _EXTERNAL_DATA:
                entry = {part.number: self._text(part) for part in self._fields(inner)}
                entries[entry.get(1, "")] = entry.get(2, "")
            elif inner.number == _DATA_LOCATION:
                is_external = self._varint() == 1
            elif inner.number == _DIMS:
                tensor.kept.append(inner)
                while self._file.tell() < inner.end:
                    tensor.dims.append(self._varint())
            elif inner.number == _DATA_TYPE:
                tensor.kept.append(inner)
                tensor.data_type = self._varint()
            elif inner.number == _NAME:
                tensor.kept.append(inner)
                tensor.name = self._text(inner)
        if is_external:
            tensor.external = self._external_range(tensor, entries)
        return tensor

    def _external_range(self, tensor: StoredTensor, entries: dict[str, str]) -> FileRange:
        location = entries.get("location", "")

        def refused(problem: str) -> InvalidArgumentError:
            return unusable(self._path, f"its weight file {location!r} {problem}")

        relative = Path(os.path.normpath(location))
        if relative.is_absolute() or ".." in relative.parts:
            raise refused("is outside the model's folder")
        path = self._path.parent / relative
        if not path.is_file():
            raise refused("is missing")
        if not os.access(path, os.R_OK):
            raise refused("may not be read")
        start, size = entries.get("offset") or "0", entries.get("length") or "0"
        if not (start.isdecimal() and size.isdecimal()):
            raise refused(f"is given the offset {start!r} and length {size!r} for {tensor.name!r}")
        bits = math.prod(tensor.dims) * BITS.get(tensor.data_type, 0)
        data = FileRange(path, int(start), int(size) or (bits + 7) // 8)
        if (found := path.stat().st_size) < (needed := data.start + data.size):
            raise refused(f"has {found} bytes, but {tensor.name!r} ends at byte {needed}")
        return data

    def _fields(self, place: Field) -> Iterator[Field]:
        """The file is at each field's value when that field is yielded."""
        start = place.body
        while start < place.end:
            self._file.seek(start)
            number, wire_type = divmod(self._varint(), 8)
            if wire_type == _VARINT:
                body = self._file.tell()
                self._varint()
                size = self._file.tell() - body
                self._file.seek(body)
            elif wire_type == LENGTH_DELIMITED:
                size = self._varint()
            elif wire_type in _FIXED_SIZES:
                size = _FIXED_SIZES[wire_type]
            else:
                raise ValueError
            body = self._file.tell()
            if not number or body + size > place.end:
                raise ValueError
            yield Field(number, start, body, body + size)
            start = body + size

    def _text(self, place: Field) -> str:
        return os.fsdecode(self._file.read(place.end - place.body))

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._file.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError
