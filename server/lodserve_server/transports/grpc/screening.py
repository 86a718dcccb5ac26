"""Checks a request against the limits before it is parsed.

Parsing first would be too late: two bytes on the wire can become a hundred bytes of memory and a
microsecond of Python.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from lodserve_kernels._native import FieldCounter, pick_fields
from lodserve_kernels.limits import Limits
from lodserve_proto import codec
from lodserve_server.transports.counting import COUNTERS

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

_Message = TypeVar("_Message", bound=Message)


def screen(kind: type[Message], message: bytes, limits: Limits) -> None:
    """Raises an error if the encoded request is malformed or exceeds a limit."""
    verdict = _field_counter(kind.DESCRIPTOR, limits).count(message)
    if verdict == _MALFORMED:
        raise codec.malformed(kind)
    if verdict != _WITHIN_LIMITS:
        raise limits.refusal(*list(COUNTERS.values())[verdict])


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
        raise limits.refusal(*COUNTERS["header"])
    return codec.parse(kind, picked)


@cache
def _field_counter(request: Any, limits: Limits) -> FieldCounter:
    maximum = [getattr(limits, limit) for limit, _ in COUNTERS.values()]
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
            if name in COUNTERS and name != "values":
                count = name
            elif is_list:
                count = "strings" if wire_type == _DELIMITED else "values"
            else:
                count = "header"
            is_per_message, is_data = name in ("shape", "lod"), is_list or name == "raw_data"
            position = list(COUNTERS).index(count)
            yield index, field.number, wire_type, child, position, is_per_message, is_data
