"""Tensors and attributes to and from lodserve.v1 messages. Client and server share it."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from lodserve_proto import payload, wire
from lodserve_proto.attributes import Attribute
from lodserve_proto.dtypes import NUMERIC, TEXT, Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import Lod, checked_lod
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_proto.v1 import inference_pb2, target_pb2, tensor_pb2
from lodserve_proto.wording import plain

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
INPUTS_FIELD = inference_pb2.RunRequest.INPUTS_FIELD_NUMBER
OUTPUTS_FIELD = inference_pb2.RunResponse.OUTPUTS_FIELD_NUMBER

DTYPE_CODES: dict[str, Any] = {
    name: tensor_pb2.DataType.Value(f"DATA_TYPE_{name.upper()}") for name in NUMERIC + TEXT
}
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}

_VALUES_AT_ONCE = 1 << 16
_RAW_FIELD = tensor_pb2.Tensor.RAW_DATA_FIELD_NUMBER
_VALUE_FIELDS = {name: f"{name.rstrip('0123456789')}_values" for name in DTYPE_CODES}
_VALUE_FIELDS["float64"] = "double_values"
_ATTRIBUTE_KINDS: dict[type, str] = {bool: "bool", int: "int", float: "float", str: "string"}

_Message = TypeVar("_Message", bound=Message)


class Timings(NamedTuple):
    """The seconds that a call spent in each of the server's stages."""

    decode: float
    queue: float
    compute: float
    encode: float


# RunResponse.timings is always encoded at this size, so that it can be written into a finished
# reply.
_TIMINGS = struct.Struct("<2sBdBdBdBd")
_TIMINGS_PREFIX = wire.field_prefix(inference_pb2.RunResponse.TIMINGS_FIELD_NUMBER, 36)
TIMINGS_SIZE = _TIMINGS.size
_DOUBLE = struct.Struct("<d")


@lru_cache(maxsize=256)
def reply_ending(version: str) -> bytes:
    """The fields of a RunResponse after its outputs, with room for `write_timings`."""
    return inference_pb2.RunResponse(version=version).SerializeToString() + bytes(TIMINGS_SIZE)


def encode_step_timings(seconds: Mapping[str, float]) -> bytes:
    """The field `step_timings` of a RunResponse."""
    return b"".join([_step_prefix(step) + _DOUBLE.pack(spent) for step, spent in seconds.items()])


@lru_cache(maxsize=1024)
def _step_prefix(step: str) -> bytes:
    """An element of `step_timings` without its last bytes, which are the seconds."""
    message = inference_pb2.RunResponse()
    message.step_timings.add(step=step, seconds=1)
    return message.SerializeToString()[: -_DOUBLE.size]


def write_timings(reply: memoryview, timings: Timings) -> None:
    """Fills the last TIMINGS_SIZE bytes of a reply."""
    decode, queue, compute, encode = timings
    fields = (0x09, decode, 0x11, queue, 0x19, compute, 0x21, encode)
    _TIMINGS.pack_into(reply, len(reply) - TIMINGS_SIZE, _TIMINGS_PREFIX, *fields)


def parse(kind: type[_Message], message: bytes) -> _Message:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise malformed(kind) from None


def malformed(kind: type[Message]) -> InvalidArgumentError:
    return InvalidArgumentError(f"the message is not a valid {kind.__name__}")


def parse_in_place(
    kind: type[_Message], message: bytes, tensors_field: int
) -> tuple[_Message, dict[int, memoryview]]:
    """Parses a message, but leaves large tensor data where it is, for `decode_tensors`."""
    if len(message) < wire.SMALLEST_DETACHED:
        return parse(kind, message), {}
    rest, spans = wire.detach_payloads(message, tensors_field, _RAW_FIELD)
    return parse(kind, rest), {index: memoryview(message)[span] for index, span in spans.items()}


def raw_spans(request: bytes) -> dict[int, slice]:
    """Where the raw data of each input lies in a RunRequest."""
    return wire.detach_payloads(request, INPUTS_FIELD, _RAW_FIELD)[1]


def decode_tensors(
    messages: Sequence[tensor_pb2.Tensor],
    payloads: Mapping[int, memoryview],
    read_shared: Callable[[tensor_pb2.RegionSpan], memoryview] | None = None,
    count_strings: Callable[[int], None] | None = None,
) -> Tensors:
    tensors: Tensors = {}
    for index in range(len(messages)):
        message = messages[index]
        name = message.name
        try:
            raw = payloads.get(index) or message.raw_data
            if read_shared and message.HasField("shared"):
                if raw or any(getattr(message, field) for field in _VALUE_FIELDS.values()):
                    raise InvalidArgumentError("it has both shared and data of its own; use one")
                raw = read_shared(message.shared)
            tensor = _decode_tensor(message, raw, count_strings)
        except InvalidArgumentError as error:
            raise error.within(plain(name) or f"tensor {index}") from None
        earlier = tensors.setdefault(name, tensor)
        if isinstance(earlier, list):
            earlier.append(tensor)
        elif earlier is not tensor:
            tensors[name] = [earlier, tensor]
    return tensors


def tensor_prefix(
    field: int, position: int, name: str, dtype: str, shape: tuple[int, ...], lod: Lod, size: int
) -> bytes:
    """Encodes all of a tensor but its `size` bytes of raw data, which must follow.

    The prefix is padded so that the data is aligned if the prefix starts at `position`.
    """
    header = _header(name, dtype, shape, lod).SerializeToString()
    header += wire.field_prefix(_RAW_FIELD, size)
    prefix = wire.field_prefix(field, len(header) + size) + header
    return wire.filler(position + len(prefix)) + prefix


def shared_tensor(name: str, tensor: Tensor, span: tensor_pb2.RegionSpan) -> bytes:
    """An input of a RunRequest whose data stays in shared memory."""
    message = _header(name, dtype_name(tensor.data), tensor.data.shape, tensor.lod)
    message.shared.CopyFrom(span)
    return wire.field_prefix(INPUTS_FIELD, message.ByteSize()) + message.SerializeToString()


def encode_as_values(name: str, tensor: Tensor) -> tensor_pb2.Tensor:
    dtype = dtype_name(tensor.data)
    message = _header(name, dtype, tensor.data.shape, tensor.lod)
    _extend(getattr(message, _VALUE_FIELDS[dtype]), tensor.data.reshape(-1))
    return message


def encode_attribute(value: Attribute) -> tensor_pb2.Attribute:
    fields: dict[str, Any]
    if isinstance(value, list):
        fields = {f"{_ATTRIBUTE_KINDS[type(value[0])] if value else 'int'}_list": {"values": value}}
    else:
        fields = {f"{_ATTRIBUTE_KINDS[type(value)]}_value": value}
    return tensor_pb2.Attribute(**fields)


def decode_attribute(message: tensor_pb2.Attribute) -> Attribute:
    field = message.WhichOneof("value")
    if field is None:
        raise InvalidArgumentError("none of its value fields is set")
    value = getattr(message, field)
    decoded: Attribute = value.values[:] if field.endswith("_list") else value
    return decoded


def decode_attributes(messages: Mapping[str, tensor_pb2.Attribute]) -> dict[str, Attribute]:
    attrs = {}
    for name in messages:
        try:
            attrs[name] = decode_attribute(messages[name])
        except InvalidArgumentError as error:
            raise error.within(f"attribute {plain(name)}") from None
    return attrs


def image_slots(target: target_pb2.Target) -> list[str]:
    """Returns the names of the inputs that take both encoded images and frames."""
    both = {DTYPE_CODES["bytes"], DTYPE_CODES["uint8"]}
    return [slot.name for slot in target.inputs if set(slot.dtypes) == both]


def _header(name: str, dtype: str, shape: Iterable[int], lod: Lod) -> tensor_pb2.Tensor:
    message = tensor_pb2.Tensor(name=name, dtype=DTYPE_CODES[dtype], shape=shape)
    for level in lod:
        _extend(message.lod.add().offsets, level)
    return message


def _extend(field: Any, values: Array) -> None:
    """Appends `values` in pieces, since a Python number takes five times the room of an int64."""
    for start in range(0, len(values), _VALUES_AT_ONCE):
        field.extend(values[start : start + _VALUES_AT_ONCE].tolist())


def _decode_tensor(
    message: tensor_pb2.Tensor, raw: bytes | memoryview, count_strings: Callable[[int], None] | None
) -> Tensor:
    dtype = DTYPE_NAMES.get(message.dtype)
    if dtype is None:
        raise InvalidArgumentError(f"dtype is {message.dtype}, which is not a valid DataType")
    shape = payload.checked_shape(message.shape)
    field = _VALUE_FIELDS[dtype]
    values = getattr(message, field)
    if raw and values:
        raise InvalidArgumentError(f"both raw_data and {field} are set; use one")
    if raw:
        data = payload.from_raw(raw, dtype, shape, count_strings)
    elif values or 0 in shape:
        data = payload.from_values(values, dtype, shape)
    else:
        raise InvalidArgumentError(
            f"there is no data; {dtype} of shape {list(shape)} needs raw_data or {field}"
        )
    if not message.lod:
        return trusted_tensor(data)
    levels = [np.array(level.offsets, np.int64) for level in message.lod]
    return trusted_tensor(data, checked_lod(levels, shape))
