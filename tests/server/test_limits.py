"""Past a limit, the refusal names its flag, on every transport, and the server serves on."""

import grpc
import numpy as np
import pytest

from lodserve import Client, Tensor, TooLargeError
from lodserve_proto import codec, oip
from lodserve_proto.oip.oip_pb2 import ModelStreamInferResponse
from lodserve_proto.v1.inference_pb2 import RunStreamRequest, RunStreamResponse
from support import crowded
from support.server import Server
from support.slow import slow_call

FLAGS = {
    "tensors": 4,
    "rank": 3,
    "lod-depth": 2,
    "values": 1000,
    "strings": 100,
    "header-size": "4KiB",
    "output-size": "1MiB",
    "work": 2_000_000,
}
PIPELINE = """
format = 1
[inputs]
BBoxes = { type = "float32", shape = [-1, -1, 4] }
Scores = { type = "float32", shape = [-1, 1, -1] }
[steps.nms]
op = "matrix_nms"
BBoxes = "BBoxes"
Scores = "Scores"
score_threshold = 0.0
nms_top_k = -1
keep_top_k = -1
background_label = -1
[outputs]
Out = "nms.Out"
"""


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    (folder / "suppress").mkdir()
    (folder / "suppress/pipeline.toml").write_text(PIPELINE)
    flags = [f"--max-{name}={value}" for name, value in FLAGS.items()]
    with Server(*flags, "--pipelines", folder) as server:
        yield server
        assert server.stop() == 0


@pytest.fixture(scope="module")
def caller(strict):
    with Client(strict.address) as client:
        yield client


@pytest.fixture(scope="module")
def channel(strict):
    with grpc.insecure_channel(strict.address) as opened:
        yield opened


def ones(*shape):
    return np.ones(shape, np.float32)


def texts(count):
    return "reshape", {"X": ["a"] * count}, {"shape": [-1]}


def concat(count):
    return "sequence_concat", {"X": [Tensor(ones(1), [[0, 1]])] * count}


@pytest.mark.parametrize(
    ("flag", "call", "most"),
    [
        ("tensors", concat, 4),
        ("rank", lambda n: ("sigmoid", {"X": ones(*[1] * n)}), 3),
        ("lod-depth", lambda n: ("sigmoid", {"X": Tensor(ones(1), [[0, 1]] * n)}), 2),
        ("values", lambda n: ("sigmoid", {"X": Tensor(ones(0), [[0] * n])}), 1000),
        ("strings", texts, 100),
        ("output-size", lambda n: ("sigmoid", {"X": ones(n)}), 1 << 18),
        ("output-size", lambda n: ("arg_max", {"X": np.ones(n, np.uint8)}, {"axis": 0}), 1 << 18),
        (
            "work",
            lambda n: ("cast", {"X": np.ones(n, np.uint8)}, {"out_dtype": "bool"}),
            1_000_000,
        ),
    ],
)
def test_a_limit_admits_its_value_and_no_more(caller, flag, call, most):
    caller.run(*call(most))
    with pytest.raises(TooLargeError, match=f"^{call(most)[0]}: .*--max-{flag}"):
        caller.run(*call(most + 1))


@pytest.mark.parametrize(
    ("method", "flag", "build"),
    [
        pytest.param(method, *case, id=f"{method.rpartition('/')[2]}, {name}")
        for method, cases in [
            (f"/{codec.SERVICE}/Run", crowded.RUN),
            (f"/{oip.SERVICE}/ModelInfer", crowded.INFER),
        ]
        for name, case in cases.items()
    ],
)
def test_a_crowded_message_is_refused(channel, method, flag, build):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(method)(build(20_000))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert f"--max-{flag} " in caught.value.details()


def test_a_refused_frame_gets_its_receipt_and_the_stream_goes_on(channel):
    receipt = RunStreamRequest(wants_receipt=True).SerializeToString()
    frames = [crowded.RUN["empty tensors"][1](20_000) + receipt, crowded.RUN["varints"][1](3)]
    replies = channel.stream_stream(f"/{codec.SERVICE}/RunStream")(iter(frames))
    first, refused, good = map(RunStreamResponse.FromString, replies)
    assert first.receipt
    assert refused.error.reason == "too-large"
    assert good.outputs[0].shape == [3]


def test_a_refused_oip_frame_keeps_its_id(channel):
    frames = [crowded.INFER["varints"][1](count) for count in (20_000, 3)]
    replies = channel.stream_stream(f"/{oip.SERVICE}/ModelStreamInfer")(iter(frames))
    refused, good = map(ModelStreamInferResponse.FromString, replies)
    assert "--max-values" in refused.error_message
    assert refused.infer_response.id == "7"
    assert good.infer_response.outputs[0].shape == [3]


def test_oip_levels_count_as_lod_depth(channel):
    names = ["X", "X.lod.0", "X.lod.1", "X.lod.2"]
    inputs = [{"name": name, "datatype": "INT8", "shape": [2]} for name in names]
    raw = [b"\0\0", b"\0\1", b"\0\1", b"\0\2"]
    with pytest.raises(grpc.RpcError, match="--max-lod-depth"):
        channel.unary_unary(f"/{oip.SERVICE}/ModelInfer")(
            crowded.infer_request("sigmoid", inputs=inputs, raw_input_contents=raw)
        )


def test_a_small_request_cannot_ask_for_a_crowded_reply(caller, channel):
    copies = Tensor(ones(2000, 0), [[0, 2000]])
    with pytest.raises(TooLargeError, match=r"2000 strings.*--max-strings"):
        caller.run("sequence_expand_as", {"X": ["a"], "Y": copies})
    with pytest.raises(TooLargeError, match=r"2001 values.*--max-values"):
        caller.run("sequence_expand", {"X": Tensor(ones(1), [[0, 1]]), "Y": copies})
    length = crowded.field(5, np.int64(2000).tobytes())
    request = crowded.run_tensor(
        "sequence_mask", "INT64", [1], length, value_lists=True, attrs=crowded.INT64_MASK
    )
    with pytest.raises(grpc.RpcError, match=r"2000 values.*--max-values"):
        channel.unary_unary(f"/{codec.SERVICE}/Run")(request)


def test_a_kernel_and_a_pipeline_s_steps_are_held_to_the_limits(caller):
    with pytest.raises(TooLargeError, match=r"^matrix_nms: .*--max-work allows \(2000000\)"):
        caller.run(*slow_call(2000))
    assert len(caller.run("suppress", slow_call(100)[1])["Out"].data) == 100
    with pytest.raises(TooLargeError, match=r"step nms: .*--max-work"):
        caller.run("suppress", slow_call(2000)[1])
