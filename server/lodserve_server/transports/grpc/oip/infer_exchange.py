"""Decodes a ModelInferRequest and encodes its ModelInferResponse."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output
from lodserve_proto import codec, payload, wire
from lodserve_proto.attributes import Attribute
from lodserve_proto.dtypes import TEXT, Array
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.oip.oip_pb2 import (
    InferTensorContents,
    ModelInferRequest,
    ModelInferResponse,
    ModelStreamInferResponse,
)
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.regions import RegionAccess, Span
from lodserve_server.calls.reply import Layout, Reply
from lodserve_server.context import Session
from lodserve_server.transports import oip_conventions as conventions
from lodserve_server.transports.grpc.oip.shared_memory import REGION, span_of
from lodserve_server.transports.grpc.screening import (
    PackedItemCounter,
    field_mask,
    peek,
    screen,
    screen_reply,
)
from lodserve_server.transports.oip_conventions import DATATYPES, Part, level_name, part_named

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
_UNSUPPORTED_PARAMETERS = ("classification",)

_Entry = TypeVar("_Entry")
_Input: TypeAlias = ModelInferRequest.InferInputTensor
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
        return conventions.session_of(_parse_in_place(self.message)[0].parameters)

    def decode(self) -> tuple[Tensors, dict[str, Attribute], Sequence[str]]:
        screen(ModelInferRequest, self.message, self._limits)
        # The parsed request is not kept: it can be much larger than the message.
        request, entries = _parse_in_place(self.message)
        self._model_name, self._id = request.model_name, request.id
        self._raw_names = [t.name for t in request.inputs if REGION not in t.parameters]
        conventions.check_version(request.model_version)
        signature = self._catalog.find(request.model_name).signature
        parts = conventions.input_parts((tensor.name for tensor in request.inputs), signature)
        raw = self._raw_entries(entries)
        counter = PackedItemCounter(self._limits)
        arrays: dict[str, tuple[Part, Array]] = {}
        for tensor, (name, part) in zip(request.inputs, parts.items(), strict=True):
            try:
                arrays[name] = (part, self._decode_input(tensor, part, raw.get(name), counter))
            except InvalidArgumentError as error:
                raise error.within(name) from None

        self._wanted: dict[str, Part] = {}
        self._spans: dict[str, Span] = {}
        for output in request.outputs:
            self._wanted[output.name] = part_named(output.name, signature.outputs, "output")
            try:
                _refuse_unsupported(output.parameters)
                if span := span_of(output.parameters):
                    self._shared.check(span)
                    self._spans[output.name] = span
            except InvalidArgumentError as error:
                raise error.within(output.name) from None
        return (
            conventions.join_inputs(arrays),
            conventions.attributes_of(request.parameters, signature),
            [part.slot.name for part in self._wanted.values()],
        )

    def reserve(self, outputs: Mapping[str, Output]) -> Mapping[str, Array]:
        screen_reply(outputs, self._limits)
        if self._spans:
            return {}
        return self._lay_out(outputs, {})

    def encode(self, outputs: Mapping[str, Tensor]) -> None:
        specs = {name: Output.of(tensor) for name, tensor in outputs.items()}
        screen_reply(specs, self._limits)
        texts = {n: payload.pack_text(outputs[n].data) for n in specs if specs[n].dtype in TEXT}
        for name in self._spans.keys() & outputs.keys():
            data = outputs[name].data
            self._write(name, texts[name] if name in texts else data.ravel().view("u1").data)
        for name, tensor in outputs.items():
            for depth, level in enumerate(tensor.lod):
                if level_name(name, depth) in self._spans:
                    self._write(level_name(name, depth), level.tobytes())
        for name, gap in self._lay_out(specs, texts).items():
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

    def _decode_input(
        self, tensor: _Input, part: Part, raw: bytes | memoryview | None, counter: PackedItemCounter
    ) -> Array:
        _refuse_unsupported(tensor.parameters)
        dtype = conventions.dtype_of(tensor.datatype, part.slot)
        shape = payload.checked_shape(tensor.shape)
        if part.level is not None:
            counter.add_offsets(math.prod(shape))
        if span := span_of(tensor.parameters):
            if tensor.contents.ListFields():
                raise InvalidArgumentError(f"both {REGION} and contents are set; use one")
            raw = self._shared.read(span)
        if raw is None:
            return _from_contents(tensor.contents, dtype, shape)
        if tensor.contents.ListFields():
            raise InvalidArgumentError("both raw_input_contents and contents are set; use one")
        return payload.from_raw(raw, dtype, shape, counter.add_strings)

    def _write(self, name: str, data: bytes | memoryview) -> None:
        try:
            self._shared.write(self._spans[name], data)
        except InvalidArgumentError as error:
            raise error.within(name) from None

    def _lay_out(
        self, outputs: Mapping[str, Output], texts: Mapping[str, bytes]
    ) -> dict[str, Array]:
        response = self._response()
        placed = []
        for name, output in outputs.items():
            placed += self._place_output(response, name, output, texts.get(name))
            for depth, level in enumerate(output.lod):
                spec = Output(level.shape, "int64")
                placed += self._place_output(
                    response, level_name(name, depth), spec, level.tobytes()
                )
        for name, part in self._wanted.items():
            if part.level is not None and part.level >= len(outputs[part.slot.name].lod):
                raise InvalidArgumentError(f"this call does not give the output {name}")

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

    def _place_output(
        self, response: ModelInferResponse, name: str, output: Output, data: bytes | None
    ) -> list[_Piece]:
        """Adds a tensor to the response, and returns its entry of raw_output_contents.

        The entry is `data` if that is given, and otherwise a gap for the output.
        """
        response.outputs.add(name=name, datatype=DATATYPES[output.dtype], shape=output.shape)
        if name in self._spans:
            # An output in shared memory needs an empty entry, as clients find entries by index.
            return [b""]
        return [(name, output) if data is None else data]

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


def _refuse_unsupported(parameters: Mapping[str, object]) -> None:
    """Refuses the tensor parameters that would change the answer. All others are only hints."""
    for name in _UNSUPPORTED_PARAMETERS:
        if name in parameters:
            raise InvalidArgumentError(f"the tensor parameter {name} is not supported")
