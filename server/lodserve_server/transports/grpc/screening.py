"""Holds a message to the limits before protobuf builds it, and a reply before it is encoded.

Two bytes on the wire can become a hundred in memory, and a microsecond of Python.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from lodserve_kernels._native import Census, pick_fields
from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output
from lodserve_proto import codec
from lodserve_proto.dtypes import TEXT

_SPARE_FIELDS = 1 << 18
_FINE, _MALFORMED = -1, -2
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WIRE_TYPES = {
    FieldDescriptor.TYPE_DOUBLE: _FIXED64,
    FieldDescriptor.TYPE_FLOAT: _FIXED32,
    FieldDescriptor.TYPE_BYTES: _DELIMITED,
    FieldDescriptor.TYPE_STRING: _DELIMITED,
    FieldDescriptor.TYPE_MESSAGE: _DELIMITED,
}

# The census's counts, in its order: each one's limit, and what passing it means.
_COUNTS = {
    "header": ("max_header_size", "the request's names, shapes and attributes take too many bytes"),
    "inputs": ("max_tensors", "the request has too many input tensors"),
    "outputs": ("max_tensors", "the request asks for too many outputs"),
    "raw_input_contents": ("max_tensors", "raw_input_contents has too many entries"),
    "shape": ("max_rank", "a tensor has too many dimensions"),
    "lod": ("max_lod_depth", "a tensor has too many LoD levels"),
    "values": ("max_values", "the request's LoD offsets and value lists hold too many values"),
    "strings": ("max_strings", "the request holds too many strings"),
}

_Message = TypeVar("_Message", bound=Message)


def screen(kind: type[Message], message: bytes, limits: Limits) -> None:
    """Raises unless a request of that kind is within the limits."""
    verdict = _census(kind.DESCRIPTOR, limits).take(message)
    if verdict == _MALFORMED:
        raise codec.malformed(kind)
    if verdict != _FINE:
        raise limits.refusal(*list(_COUNTS.values())[verdict])


def field_mask(kind: type[Message], *names: str) -> int:
    return sum(1 << kind.DESCRIPTOR.fields_by_name[name].number for name in names)


def peek(kind: type[_Message], message: bytes, mask: int, limits: Limits) -> _Message:
    """Parses only the plain fields of a `field_mask`. The message need not have been screened."""
    # With more fields than this, `screen` will refuse it. The margin keeps a refused frame's id.
    most = limits.max_header_size + 3 * limits.max_tensors + _SPARE_FIELDS
    picked = pick_fields(message, mask, most)
    if picked is None:
        raise codec.malformed(kind)
    if len(picked) > limits.max_header_size:
        raise limits.refusal(*_COUNTS["header"])
    return codec.parse(kind, picked)


class Tally:
    """Counts what a census cannot see: strings and LoD offsets that are packed as raw data."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._strings = self._offsets = 0

    def add_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > self._limits.max_strings:
            raise self._limits.refusal(*_COUNTS["strings"])

    def add_offsets(self, count: int) -> None:
        self._offsets += count
        if self._offsets > self._limits.max_values:
            raise self._limits.refusal(*_COUNTS["values"])


def screen_reply(outputs: Mapping[str, Output], limits: Limits, *, as_lists: bool = False) -> None:
    values = strings = 0
    for output in outputs.values():
        for level in output.lod:
            values += len(level)
        if output.dtype in TEXT:
            strings += math.prod(output.shape)
        elif as_lists:
            values += math.prod(output.shape)
    if values > limits.max_values:
        problem = f"the reply's LoD offsets and value lists would hold {values} values"
        raise limits.refusal("max_values", problem)
    if strings > limits.max_strings:
        raise limits.refusal("max_strings", f"the reply would hold {strings} strings")


@cache
def _census(request: Any, limits: Limits) -> Census:
    most = [getattr(limits, limit) for limit, _ in _COUNTS.values()]
    return Census(list(_rules(request)), most)


def _rules(request: Any) -> Iterator[tuple[int, int, int, int, int, bool, bool]]:
    types = [request]
    for index, descriptor in enumerate(types):  # The list grows as fields lead to other types.
        for field in descriptor.fields:
            name, wire_type, child = field.name, _WIRE_TYPES.get(field.type, _VARINT), 0
            if field.message_type:
                child = len(types)
                types.append(field.message_type)
            is_list = name == "offsets" or name.endswith(("_values", "_contents"))
            if name in _COUNTS and name != "values":
                count = name
            elif is_list:
                count = "strings" if wire_type == _DELIMITED else "values"
            else:
                count = "header"
            is_local, is_data = name in ("shape", "lod"), is_list or name == "raw_data"
            position = list(_COUNTS).index(count)
            yield index, field.number, wire_type, child, position, is_local, is_data
