"""Decodes a RunRequest and encodes its RunResponse."""

from collections.abc import Mapping, Sequence

from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output
from lodserve_proto import codec
from lodserve_proto.attributes import Attribute
from lodserve_proto.dtypes import TEXT, Array
from lodserve_proto.payload import pack_text
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_proto.v1.inference_pb2 import RunRequest, RunResponse
from lodserve_proto.v1.tensor_pb2 import RegionSpan
from lodserve_server.calls.regions import RegionAccess, Span
from lodserve_server.calls.reply import Layout, Reply
from lodserve_server.transports.counting import PackedItemCounter, screen_reply
from lodserve_server.transports.grpc.screening import (
    field_mask,
    peek,
    screen,
)

_TARGET = field_mask(RunRequest, "target")


class RunExchange:
    """The `Exchange` of one `Run` call, or of one frame of `RunStream`."""

    version: str
    step_seconds: Mapping[str, float] = {}

    def __init__(self, message: bytes, limits: Limits, shared: RegionAccess) -> None:
        self.message = message
        self._limits = limits
        self._shared = shared

    def target_name(self) -> str:
        return peek(RunRequest, self.message, _TARGET, self._limits).target

    def session(self) -> None:
        """Only the call's metadata names one."""

    def request_id(self) -> str:
        return ""

    def decode(self) -> tuple[Tensors, dict[str, Attribute], Sequence[str]]:
        screen(RunRequest, self.message, self._limits)
        # The parsed request is not kept: it can be much larger than the message.
        request, payloads = codec.parse_in_place(RunRequest, self.message, codec.INPUTS_FIELD)
        self._value_lists = request.value_lists
        count_strings = PackedItemCounter(self._limits).add_strings
        inputs = codec.decode_tensors(request.inputs, payloads, self._read_shared, count_strings)
        return inputs, codec.decode_attributes(request.attrs), request.outputs[:]

    def reserve(self, outputs: Mapping[str, Output]) -> Mapping[str, Array]:
        screen_reply(outputs, self._limits, as_lists=self._value_lists)
        if self._value_lists:
            return {}
        return self._lay_out(outputs, {})

    def encode(self, outputs: Mapping[str, Tensor]) -> None:
        specs = {name: Output.of(tensor) for name, tensor in outputs.items()}
        screen_reply(specs, self._limits, as_lists=self._value_lists)
        if self._value_lists:
            tensors = [codec.encode_as_values(name, tensor) for name, tensor in outputs.items()]
            message = RunResponse(outputs=tensors).SerializeToString()
            self.reply = self._reply_of([message])
            return
        texts = {name: pack_text(outputs[name].data) for name in specs if specs[name].dtype in TEXT}
        for name, gap in self._lay_out(specs, texts).items():
            gap[...] = outputs[name].data

    def raw_inputs(self) -> Mapping[str, slice]:
        if self._shared.used:
            return {}
        inputs = codec.parse_in_place(RunRequest, self.message, codec.INPUTS_FIELD)[0].inputs
        return {inputs[index].name: span for index, span in codec.raw_spans(self.message).items()}

    def seal(self, timings: codec.Timings) -> bytes:
        codec.write_timings(self.reply.view, timings)
        return self.reply.message

    def _read_shared(self, span: RegionSpan) -> memoryview:
        return self._shared.read(Span(span.region, span.offset, span.byte_size))

    def _lay_out(
        self, outputs: Mapping[str, Output], texts: Mapping[str, bytes]
    ) -> dict[str, Array]:
        pieces: list[bytes | tuple[str, Output]] = []
        position = 0
        for name, output in outputs.items():
            size = len(texts[name]) if name in texts else output.nbytes
            prefix = codec.tensor_prefix(
                codec.OUTPUTS_FIELD, position, name, output.dtype, output.shape, output.lod, size
            )
            pieces += [prefix, texts.get(name, (name, output))]
            position += len(prefix) + size
        self.reply = self._reply_of(pieces)
        return self.reply.gaps()

    def _reply_of(self, pieces: Sequence[bytes | tuple[str, Output]]) -> Reply:
        ending = codec.reply_ending(self.version)
        if self.step_seconds:
            ending = codec.encode_step_timings(self.step_seconds) + ending
        return Reply(Layout([*pieces, ending], self._limits.max_message_size))
