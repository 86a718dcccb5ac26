"""Encodes the request of `run`, and decodes its reply."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from lodserve._heap import expect_messages_of
from lodserve._shared import SharedArrays
from lodserve_proto import codec
from lodserve_proto.attributes import as_attributes
from lodserve_proto.detections import Outputs
from lodserve_proto.dtypes import TEXT, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.image_objects import has_image_objects, with_images_encoded
from lodserve_proto.payload import pack_text
from lodserve_proto.tensor import Input, Tensors, as_tensors
from lodserve_proto.v1.inference_pb2 import RunRequest, RunResponse, RunStreamResponse
from lodserve_proto.wording import unknown_name


class Result(Outputs):
    """A call's outputs by slot. `timings` holds the seconds it spent in each server stage.

    `step_timings` holds the seconds of each of a pipeline's steps, in order.
    `version` is a digest of the pipeline's files that answered, or lodserve's for an operator.
    """

    timings: codec.Timings
    step_timings: dict[str, float]
    version: str = ""

    def __missing__(self, slot: str) -> NoReturn:
        raise KeyError(unknown_name("output", slot, self))


def encode_request(
    name: str,
    inputs: Mapping[str, Input],
    attrs: Mapping[str, object] | None,
    outputs: Sequence[str] | None,
    shared: SharedArrays | None = None,
    more_fields: bytes = b"",
    images: Collection[str] = (),
) -> bytes:
    try:
        header = RunRequest(target=name, outputs=[outputs] if isinstance(outputs, str) else outputs)
        for key, value in as_attributes(attrs).items():
            header.attrs[key].CopyFrom(codec.encode_attribute(value))
        if images and has_image_objects(inputs):
            inputs = with_images_encoded(inputs, images)
        return _join(header.SerializeToString() + more_fields, as_tensors(inputs), shared)
    except InvalidArgumentError as error:
        raise error.within(name) from None
    except (TypeError, UnicodeEncodeError) as error:
        raise InvalidArgumentError(
            f"{name}: names and text must be valid strings: {error}"
        ) from None


def decode_reply(reply: bytes) -> Result:
    message, payloads = codec.parse_in_place(RunResponse, reply, codec.OUTPUTS_FIELD)
    return fill_result(Result(), message, payloads)


def fill_result(
    result: Result, message: RunResponse | RunStreamResponse, payloads: Mapping[int, memoryview]
) -> Result:
    outputs: Any = codec.decode_tensors(message.outputs, payloads)  # No output is a list.
    result.update(outputs)
    result.version = message.version
    spent = message.timings
    result.timings = codec.Timings(
        spent.decode_seconds, spent.queue_seconds, spent.compute_seconds, spent.encode_seconds
    )
    result.step_timings = {each.step: each.seconds for each in message.step_timings}
    return result


def _join(header: bytes, inputs: Tensors, shared: SharedArrays | None) -> bytes:
    """Appends the inputs to `header`. Each array is copied once, straight into the message."""
    pieces: list[Any] = [header]
    position = len(header)
    for slot, value in inputs.items():
        for tensor in value if isinstance(value, list) else (value,):
            if shared and (span := shared.find(tensor.data)):
                pieces.append(reference := codec.shared_tensor(slot, tensor, span))
                position += len(reference)
                continue
            data, dtype = tensor.data, dtype_name(tensor.data)
            raw = pack_text(data) if dtype in TEXT else data
            size = len(raw) if isinstance(raw, bytes) else raw.nbytes
            prefix = codec.tensor_prefix(
                codec.INPUTS_FIELD, position, slot, dtype, data.shape, tensor.lod, size
            )
            pieces += [prefix, raw]
            position += len(prefix) + size
    expect_messages_of(position)
    return b"".join(pieces)
