"""Checks a request against the limits before it is parsed, and a reply before it is encoded.

Parsing first would be too late: two bytes on the wire can become a hundred bytes of memory and a
microsecond of Python.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from lodserve_kernels._native import FieldCounter, pick_fields
from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output
from lodserve_proto import codec
from lodserve_proto.dtypes import TEXT

_PEEK_MARGIN = 1 << 18
_WITHIN_LIMITS, _MALFORMED = -1, -2
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WIRE_TYPES = {
    FieldDescriptor.TYPE_DOUBLE: _FIXED64,
    FieldDescriptor.TYPE_FLOAT: _FIXED32,
    FieldDescriptor.TYPE_BYTES: _DELIMITED,
    FieldDescriptor.TYPE_STRING: _DELIMITED,
    FieldDescriptor.TYPE_MESSAGE: _DELIMITED,
}

# These are the field counter's counters, in its order. Each has the name of its limit, and the
# error text for a request that exceeds it.
_COUNTERS = {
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
    """Raises an error if the encoded request is malformed or exceeds a limit."""
    verdict = _field_counter(kind.DESCRIPTOR, limits).count(message)
    if verdict == _MALFORMED:
        raise codec.malformed(kind)
    if verdict != _WITHIN_LIMITS:
        raise limits.refusal(*list(_COUNTERS.values())[verdict])


def field_mask(kind: type[Message], *names: str) -> int:
    """Returns a bit mask of the named fields' numbers, for `peek`."""
    return sum(1 << kind.DESCRIPTOR.fields_by_name[name].number for name in names)


def peek(kind: type[_Message], message: bytes, mask: int, limits: Limits) -> _Message:
    """Parses only the scalar fields in `mask`. This is safe on a message not yet screened."""
    # The search stops after this many fields, since `screen` refuses such a message anyway. The
    # margin lets us find the id of a frame that is refused, for its error reply.
    maximum = limits.max_header_size + 3 * limits.max_tensors + _PEEK_MARGIN
    picked = pick_fields(message, mask, maximum)
    if picked is None:
        raise codec.malformed(kind)
    if len(picked) > limits.max_header_size:
        raise limits.refusal(*_COUNTERS["header"])
    return codec.parse(kind, picked)


class PackedItemCounter:
    """Limits the strings and LoD offsets packed in raw data, which the field counter cannot see."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._strings = self._offsets = 0

    def add_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > self._limits.max_strings:
            raise self._limits.refusal(*_COUNTERS["strings"])

    def add_offsets(self, count: int) -> None:
        self._offsets += count
        if self._offsets > self._limits.max_values:
            raise self._limits.refusal(*_COUNTERS["values"])


def screen_reply(outputs: Mapping[str, Output], limits: Limits, *, as_lists: bool = False) -> None:
    """Raises an error if the reply would hold too many values or strings."""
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
def _field_counter(request: Any, limits: Limits) -> FieldCounter:
    maximum = [getattr(limits, limit) for limit, _ in _COUNTERS.values()]
    return FieldCounter(list(_counting_rules(request)), maximum)


def _counting_rules(request: Any) -> Iterator[tuple[int, int, int, int, int, bool, bool]]:
    """Yields the field counter's rule for each field of a request type.

    A field's name decides which counter it adds to. A field whose name is not recognised here
    counts as header.
    """
    types = [request]
    for index, descriptor in enumerate(types):  # The list grows as fields lead to other types.
        for field in descriptor.fields:
            name, wire_type, child = field.name, _WIRE_TYPES.get(field.type, _VARINT), 0
            if field.message_type:
                child = len(types)
                types.append(field.message_type)
            is_list = name == "offsets" or name.endswith(("_values", "_contents"))
            if name in _COUNTERS and name != "values":
                count = name
            elif is_list:
                count = "strings" if wire_type == _DELIMITED else "values"
            else:
                count = "header"
            is_per_message, is_data = name in ("shape", "lod"), is_list or name == "raw_data"
            position = list(_COUNTERS).index(count)
            yield index, field.number, wire_type, child, position, is_per_message, is_data
