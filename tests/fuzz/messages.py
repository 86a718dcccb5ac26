"""Requests as the server reads them, and replies as the client does."""

import zlib
from contextlib import suppress
from functools import partial
from unittest.mock import patch

from google.protobuf.message import DecodeError

from fuzz.edits import edit_message, odd_field
from fuzz.reader import Reader
from lodserve._frames import StreamState
from lodserve._messages import decode_reply, encode_request
from lodserve_kernels import isa
from lodserve_kernels.limits import Limits
from lodserve_kernels.registry import OPERATORS
from lodserve_proto import codec, payload, wire
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InternalError, LodserveError
from lodserve_proto.oip import oip_pb2 as oip
from lodserve_proto.tensor import Tensor, as_tensors
from lodserve_proto.v1 import inference_pb2 as pb
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.preparation import Preparation
from lodserve_server.calls.regions import RegionAccess, Regions
from lodserve_server.calls.repeats import Repeats
from lodserve_server.settings import Settings
from lodserve_server.transports.grpc.oip.infer_exchange import InferExchange, StreamInferExchange
from lodserve_server.transports.grpc.screening import field_mask, peek, screen
from lodserve_server.transports.grpc.v1.run_exchange import RunExchange
from lodserve_server.transports.oip.conventions import DATATYPES
from support.oip import flattened

# So low that a short message can pass each of them.
LIMITS = Limits(
    max_message_size=1 << 16,
    max_header_size=1 << 10,
    max_tensors=8,
    max_rank=6,
    max_lod_depth=3,
    max_values=500,
    max_strings=8,
    max_output_size=1 << 16,
    max_work=1 << 18,
    on_server=True,
)
ANY_SIZE = Limits()
TIMINGS = codec.Timings(1.0, 2.0, 3.0, 4.0)
CATALOG = Catalog()
REGIONS = Regions(Settings(shared_memory=True))  # None is ever registered.

CALLS = [
    (name, as_tensors(operator.signature.example.inputs), operator.signature.example.attrs)
    for name, operator in OPERATORS.items()
]
CALLS += [
    ("sequence_reverse", {"X": Tensor(items, [[0, 2]])}, {})
    for items in (["a", "é"], [b"", b"\xff"], [True, False])
]
isa.current()  # libFuzzer must know the library's counters before it starts.


def run_requests():
    for name, inputs, attrs in CALLS:
        yield (raw := encode_request(name, inputs, attrs, None))
        request = pb.RunRequest.FromString(raw)
        tensors = [
            codec.encode_as_values(slot, tensor)
            for slot, value in inputs.items()
            for tensor in (value if isinstance(value, list) else [value])
        ]
        typed = pb.RunRequest(target=name, inputs=tensors, attrs=request.attrs, value_lists=True)
        yield typed.SerializeToString(deterministic=True)


def oip_requests():
    fields = {"f": "fp32", "i": "int64", "u": "uint", "b": "bool"}
    for name, inputs, attrs in CALLS:
        for is_raw in (True, False):
            request = oip.ModelInferRequest(model_name=name)
            for key, value in attrs.items():
                request.parameters[key].string_param = str(value)
            for key, data in flattened(inputs).items():
                datatype = DATATYPES[dtype_name(data)]
                tensor = request.inputs.add(name=key, datatype=datatype, shape=data.shape)
                if data.dtype == object:
                    request.raw_input_contents.append(payload.pack_text(data))
                elif is_raw:
                    request.raw_input_contents.append(data.tobytes())
                else:
                    values = getattr(tensor.contents, f"{fields[data.dtype.kind]}_contents")
                    values.extend(data.ravel().tolist())
            if not is_raw:
                request.outputs.add(name=next(iter(OPERATORS[name].signature.outputs)))
            yield request.SerializeToString(deterministic=True)


def _access():
    return RegionAccess(REGIONS, "unix:")


def run_exchange(message):
    return RunExchange(message, LIMITS, _access())


def oip_exchange(kind, message):
    return kind(message, CATALOG, LIMITS, _access())


def do_work(work, args):
    isa.call_kernel(work, args) if isinstance(work, str) else work(*args)


def full_path(exchange, repeats=None):
    call = Preparation(CATALOG.find(exchange.target_name()), exchange, LIMITS)
    do_work(call.plan.work, call.args)
    call.encode()
    if repeats:
        repeats.learn(call)
        repeats.learn(call)
    return exchange.seal(TIMINGS)


def shortcut(exchange, repeat):
    do_work(repeat.work, repeat.bind(exchange))
    return exchange.seal(TIMINGS)


def outcome(path, *args):
    try:
        return path(*args)
    except InternalError:
        raise
    except LodserveError as error:
        return error.code


def in_place():
    return patch.object(wire, "SMALLEST_DETACHED", 0)


def parsed(kind, message):
    with suppress(DecodeError):
        return kind.FromString(message)


def assert_same_message(walked, whole):
    # As bytes, since a NaN equals nothing.
    left, right = (m and m.SerializeToString(deterministic=True) for m in (walked, whole))
    assert left == right, f"the walker read {left}, but protobuf {right}"


def check_walker(kind, field, message, reached):
    rest, spans = wire.detach_payloads(message, kind.DESCRIPTOR.fields_by_name[field].number, RAW)
    if walked := parsed(kind, rest):
        for index, span in spans.items():
            getattr(walked, field)[index].raw_data = message[span]
            reached["payload detached"] += 1
    assert_same_message(walked, parsed(kind, message))


def check_oip_walker(message):
    kind = oip.ModelInferRequest
    rest, spans = wire.detach_field(message, kind.RAW_INPUT_CONTENTS_FIELD_NUMBER)
    if walked := parsed(kind, rest):
        walked.raw_input_contents.extend(message[span] for span in spans)
    assert_same_message(walked, parsed(kind, message))


def check_screening(kind, name, message):
    """Whatever protobuf reads, the native walkers read alike."""
    if whole := parsed(kind, message):
        assert outcome(screen, kind, message, ANY_SIZE) is None, (
            "the field counter refuses the message"
        )
        picked = outcome(peek, kind, message, field_mask(kind, name), ANY_SIZE)
        assert getattr(picked, name, None) == getattr(whole, name), f"peek gives {picked}"


def serve(open_exchange, message, reached):
    """The reply, which must be the same in place, and by the shortcut for repeated calls."""
    exchange, repeats = open_exchange(message), Repeats(CATALOG)
    with in_place():
        expected = outcome(full_path, open_exchange(message))
    try:
        reply = full_path(exchange, repeats)
    except LodserveError as error:
        if error.code != expected:
            raise AssertionError(f"in place, the outcome is {expected}") from error
        if isinstance(exchange, StreamInferExchange):
            oip.ModelStreamInferResponse.FromString(exchange.failure(error))
        raise
    assert reply == expected, "in place, the reply differs"

    anywhere = zlib.crc32(message) % len(message)
    for span in [*exchange.raw_inputs().values(), slice(anywhere, anywhere + 1)]:
        changed = bytearray(message)
        changed[span] = bytes(byte ^ (anywhere % 255 + 1) for byte in message[span])
        again = open_exchange(bytes(changed))
        if repeat := repeats.find(again):
            wanted = outcome(full_path, open_exchange(again.message))
            assert outcome(shortcut, again, repeat) == wanted, f"the repeat differs: {changed}"
            reached["repeat"] += 1
    return reply


def read_run_request(message, reached):
    check_walker(pb.RunRequest, "inputs", message, reached)
    check_screening(pb.RunRequest, "target", message)
    reply = serve(run_exchange, message, reached)
    assert not isinstance(outcome(decode_reply, reply), str), "the client refuses the reply"


def read_oip_request(message, reached):
    check_oip_walker(message)
    check_screening(oip.ModelInferRequest, "model_name", message)
    if len(message) % 2:
        reply = serve(partial(oip_exchange, StreamInferExchange), message, reached)
        response = oip.ModelStreamInferResponse.FromString(reply).infer_response
    else:
        reply = serve(partial(oip_exchange, InferExchange), message, reached)
        response = oip.ModelInferResponse.FromString(reply)
    dtypes = {datatype: dtype for dtype, datatype in DATATYPES.items()} | {"BYTES": "bytes"}
    for output, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        data = outcome(payload.from_raw, raw, dtypes[output.datatype], tuple(output.shape))
        assert not isinstance(data, str), f"the data of {output.name} does not fit its header"


def read_reply(message, reached):
    check_walker(pb.RunStreamResponse, "outputs", message, reached)
    state = StreamState("softmax", None, None, None, None, latest=False)
    state.offer({})
    with in_place():
        outcome(state.receive, message)
    decode_reply(message)


def _reader(name, kind, samples, read):
    def build(rng):
        message = kind.FromString(rng.choice(samples))
        for _ in rng.edits():
            edit_message(message, rng)
        content = message.SerializeToString(deterministic=True)
        return content + odd_field(rng) if rng.randrange(4) == 3 else content

    return Reader(name, samples, build, read)


RAW = pb.RunRequest().inputs.add().RAW_DATA_FIELD_NUMBER
REQUESTS = list(run_requests())
REPLIES = [full_path(run_exchange(request)) for request in REQUESTS]
READERS = [
    _reader("Run request", pb.RunRequest, REQUESTS, read_run_request),
    _reader("OIP request", oip.ModelInferRequest, list(oip_requests()), read_oip_request),
    _reader("reply", pb.RunStreamResponse, REPLIES, read_reply),
]
