"""Decodes a ModelInferRequest and encodes its ModelInferResponse."""

import binascii
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output
from lodserve_proto import codec, payload, wire
from lodserve_proto.attributes import Attribute
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.oip.oip_pb2 import (
    InferParameter,
    InferTensorContents,
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.calls.reply import Layout, Reply
from lodserve_server.context import Session
from lodserve_server.transports.counting import PackedItemCounter
from lodserve_server.transports.grpc.screening import field_mask, peek, screen
from lodserve_server.transports.oip import conventions
from lodserve_server.transports.oip.conventions import DATATYPES, Parameters, Part
from lodserve_server.transports.oip.inputs import Input, decode_inputs
from lodserve_server.transports.oip.outputs import FlatOutput, RequestedOutputs
from lodserve_server.transports.oip.shared_memory import REGION

_MODEL_NAME = field_mask(ModelInferRequest, "model_name")
_ID = field_mask(ModelInferRequest, "id")
_RAW_INPUTS = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}

_Entry = TypeVar("_Entry")
_Piece: TypeAlias = bytes | tuple[str, Output]


class InferExchange:
    """The `Exchange` of one Open Inference Protocol call."""

    version: str
    step_seconds: Mapping[str, float]

    def __init__(
        self, message: bytes, catalog: Catalog, limits: Limits, shared: RegionAccess
    ) -> None:
        self.message = message
        self._catalog = catalog
        self._limits = limits
        self._shared = shared

    def target_name(self) -> str:
        return peek(ModelInferRequest, self.message, _MODEL_NAME, self._limits).model_name

    def request_id(self) -> str:
        return peek(ModelInferRequest, self.message, _ID, self._limits).id

    def session(self) -> Session | None:
        screen(ModelInferRequest, self.message, self._limits)
        return conventions.session_of(_plain(_parse_in_place(self.message)[0].parameters))

    def decode(self) -> tuple[Tensors, dict[str, Attribute], Sequence[str]]:
        screen(ModelInferRequest, self.message, self._limits)
        # The parsed request is not kept: it can be much larger than the message.
        request, entries = _parse_in_place(self.message)
        self._model_name, self._id = request.model_name, request.id
        self._raw_names = [t.name for t in request.inputs if REGION not in t.parameters]
        conventions.check_version(request.model_version)
        target = self._catalog.find(request.model_name)
        raw, counter = self._raw_entries(entries), PackedItemCounter(self._limits)
        given = [_input(tensor, raw.get(tensor.name), counter) for tensor in request.inputs]
        inputs = decode_inputs(given, target.signature, counter, self._shared)
        requested = [(output.name, _plain(output.parameters)) for output in request.outputs]
        self._outputs = RequestedOutputs(requested, target, self._limits, self._shared)
        attrs = conventions.attributes_of(_plain(request.parameters), target.signature)
        return inputs, attrs, self._outputs.slots()

    def reserve(self, outputs: Mapping[str, Output]) -> Mapping[str, Array]:
        flat = self._outputs.planned(outputs)
        return {} if flat is None else self._lay_out(flat)

    def encode(self, outputs: Mapping[str, Tensor]) -> None:
        for name, gap in self._lay_out(self._outputs.computed(outputs)).items():
            gap[...] = outputs[name].data

    def raw_inputs(self) -> Mapping[str, slice]:
        if self._shared.used:
            return {}
        return self._raw_entries(wire.detach_field(self.message, _RAW_INPUTS)[1])

    def seal(self, timings: codec.Timings) -> bytes:
        return self.reply.message

    def _raw_entries(self, entries: Sequence[_Entry]) -> dict[str, _Entry]:
        """Pairs the entries of raw_input_contents with the names of their inputs."""
        names = self._raw_names
        if entries and len(entries) != len(names):
            raise InvalidArgumentError(
                f"raw_input_contents has {len(entries)} entries, but must have one for each "
                f"input ({len(names)}); a request cannot mix it with contents"
            )
        return dict(zip(names, entries, strict=False))

    def _lay_out(self, outputs: Sequence[FlatOutput]) -> dict[str, Array]:
        response = self._response()
        for name, _, spec, _ in outputs:
            response.outputs.add(name=name, datatype=DATATYPES[spec.dtype], shape=spec.shape)
        # An output in shared memory needs an empty entry, as clients find entries by index.
        placed = [b"" if each.name in self._outputs.spans else each.raw() for each in outputs]

        header = response.SerializeToString()
        pieces: list[_Piece] = [header]
        end = len(header)
        for piece in placed:
            size = len(piece) if isinstance(piece, bytes) else piece[1].nbytes
            prefix = wire.field_prefix(_RAW_OUTPUTS, size)
            prefix = wire.filler(end + len(prefix)) + prefix
            pieces += [prefix, piece]
            end += len(prefix) + size
        self.reply = Reply(Layout([self._envelope(end), *pieces], self._limits.max_message_size))
        return self.reply.gaps()

    def _response(self) -> ModelInferResponse:
        response = ModelInferResponse(
            model_name=self._model_name, model_version=conventions.VERSION, id=self._id
        )
        response.parameters["lodserve_version"].string_param = self.version
        return response

    def _envelope(self, size: int) -> bytes:
        """Returns the bytes that precede a response of `size` bytes. They must keep it aligned."""
        return b""


class StreamInferExchange(InferExchange):
    """The `Exchange` of one frame of a stream, whose reply is a ModelStreamInferResponse."""

    def failure(self, error: LodserveError) -> bytes:
        try:
            request_id = peek(ModelInferRequest, self.message, _ID, self._limits).id
        except LodserveError:
            request_id = ""
        response = _mark_final(ModelInferResponse(id=request_id))
        failure = ModelStreamInferResponse(error_message=str(error), infer_response=response)
        return failure.SerializeToString()

    def _response(self) -> ModelInferResponse:
        return _mark_final(super()._response())

    def _envelope(self, size: int) -> bytes:
        prefix = wire.field_prefix(ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, size)
        return wire.filler(len(prefix)) + prefix


def _mark_final(response: ModelInferResponse) -> ModelInferResponse:
    """Marks a response as its request's last one.

    Triton's clients wait for this mark, because a Triton model may answer one request many times.
    """
    response.parameters["triton_final_response"].bool_param = True
    return response


def _parse_in_place(message: bytes) -> tuple[ModelInferRequest, Sequence[bytes | memoryview]]:
    """Returns the parsed request and its raw entries, which are views if the message is large."""
    is_small = len(message) < wire.SMALLEST_DETACHED
    rest, spans = (message, []) if is_small else wire.detach_field(message, _RAW_INPUTS)
    request = codec.parse(ModelInferRequest, rest)
    return request, [memoryview(message)[span] for span in spans] or request.raw_input_contents[:]


def _plain(parameters: Mapping[str, InferParameter]) -> Parameters:
    values = {}
    for name in parameters:
        field = parameters[name].WhichOneof("parameter_choice")
        values[name] = getattr(parameters[name], field) if field else None
    return values


def _input(
    tensor: ModelInferRequest.InferInputTensor,
    entry: bytes | memoryview | None,
    counter: PackedItemCounter,
) -> Input:
    parameters = _plain(tensor.parameters)

    def read(part: Part, dtype: str, shape: tuple[int, ...], shared: memoryview | None) -> Array:
        raw = entry if shared is None else shared
        if raw is None:
            array = _from_contents(tensor.contents, dtype, shape)
        elif tensor.contents.ListFields():
            other = "raw_input_contents" if shared is None else REGION
            raise InvalidArgumentError(f"both {other} and contents are set; use one")
        else:
            array = payload.from_raw(raw, dtype, shape, counter.add_strings)
        if (
            dtype == "bytes"
            and conventions.takes_images(part.slot)
            and conventions.is_base64(parameters)
        ):
            return payload.from_values(_from_base64(array), dtype, shape)
        return array

    return Input(tensor.name, tensor.datatype, tensor.shape, parameters, read)


def _from_base64(files: Array) -> list[bytes]:
    """Line ends are allowed, since MIME's encoders break their lines."""
    try:
        return [
            binascii.a2b_base64(file.translate(None, b"\r\n"), strict_mode=True)
            for file in files.flat
        ]
    except ValueError as error:
        raise InvalidArgumentError(f"the data is not base64: {error}") from None


def _from_contents(contents: InferTensorContents, dtype: str, shape: tuple[int, ...]) -> Array:
    datatype = DATATYPES[dtype]
    field = _CONTENTS_FIELDS.get(datatype)
    given = [descriptor.name for descriptor, _ in contents.ListFields()]
    if given != [field] and (given or 0 not in shape):
        problem = f"the data is in {' and '.join(given)}" if given else "there is no data"
        places = f"raw_input_contents or {field}" if field else "raw_input_contents"
        raise InvalidArgumentError(f"{problem}, but {datatype} needs {places}")
    values = getattr(contents, given[0]) if given else []
    if dtype == "string":
        values = [payload.decoded_text(item, index) for index, item in enumerate(values)]
    return payload.from_values(values, dtype, shape)
