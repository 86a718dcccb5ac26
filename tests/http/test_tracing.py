"""Steps' times, request ids, the log of slow calls, and spans as an OTLP receiver gets them."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing
from itertools import pairwise

import grpc
import numpy as np
import pytest
from click.testing import CliRunner
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider

import lodserve
from lodserve import AsyncClient, Client, Tensor
from lodserve._messages import encode_request
from lodserve_proto import oip
from lodserve_proto.codec import SERVICE
from lodserve_proto.oip.oip_pb2 import ModelInferRequest
from lodserve_server import load_pipeline
from lodserve_server.calls.stats import CallStats
from lodserve_server.cli import main
from lodserve_server.tracing.environment import tracing
from support.collector import Collector, variables
from support.pipelines import onnx_model, write_pipeline
from support.server import Server, wait_until
from support.state import FAIL_WITHIN, HOLD, frame, write_pipelines

PROTOCOLS = ["grpc", "http/protobuf"]
STAGES = ["receive", "decode", "queue", "compute", "encode"]
STEPS = ["before", "log", "after"]
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
X = {"X": [[1.0, 2.0]]}

CLOCK = """
    inputs.X = { type = "float32", shape = [-1, 2] }
    steps.zero = { op = "softmax", X = "X" }
    steps.clock = { python = "steps.py:clock", inputs.x = "zero" }
    outputs.Out = "clock"
"""
# Each row gets the times at which the step began and ended.
CLOCK_STEP = """
    import time, numpy as np
    def clock(x):
        began = time.time_ns()
        time.sleep(0.01)
        return np.array([[began, time.time_ns()]] * len(x.data))
"""
EACH = """
    per_image.max_images = 300
    inputs.Image = "image"
    steps.small = { op = "prepare_image", Image = "Image", size = [4, 4] }
    outputs.Out = "small"
"""
FUSED = """
    inputs.X = { type = "float32", shape = [-1, 2], lod_levels = 1 }
    steps.model = { model = "model.onnx", input = "X", sequence_axis = 1, max_batch = 1 }
    steps.decode = { op = "ctc_greedy_decode", X = "model" }
    outputs.Out = "decode"
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_pipelines(tmp_path_factory.mktemp("traced"))
    write_pipeline(root / "clock", CLOCK, steps_py=CLOCK_STEP)
    batching = "    batching = { max_size = 2, max_wait_ms = 1000 }"
    write_pipeline(root / "pairs", batching + CLOCK, steps_py="def clock(x): return x")
    write_pipeline(root / "each", EACH)
    ports = {"x": ("float32", ["N", "T", 2])}, {"y": ("float32", ["N", "T", 5])}
    model = onnx_model([("MatMul", ["x", "w"], "y", {})], *ports, w=np.eye(2, 5, dtype="f"))
    write_pipeline(root / "fused", FUSED, model_onnx=model)
    return root


@pytest.fixture(scope="module")
def collector():
    with closing(Collector()) as running:
        yield running


@pytest.fixture(scope="module")
def server(root, collector):
    env = variables("grpc", collector.ports["grpc"])
    flags = "--log-format", "json", "--log-level", "debug", "--slow-after", 0.009, "--http-port", 0
    with Server("--pipelines", root, *flags, env=env) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


def logged(server, message, request_id):
    def find():
        lines = server.output().splitlines(keepends=True)
        events = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        wanted = {"message": message, "request_id": request_id}
        return [event for event in events if wanted.items() <= event.items()]

    return wait_until(find)[0]


def run_with(server, request_id, *headers):
    with grpc.insecure_channel(server.address) as channel:
        request = encode_request("softmax", X, None, None)
        metadata = [("x-request-id", request_id), *headers]
        channel.unary_unary(f"/{SERVICE}/Run")(request, metadata=metadata)


def assert_nested(root):
    for node in root.walk():
        inner = [moment for child in node.children for moment in child.times]
        moments = [node.times[0], *inner, node.times[1]]
        assert moments == sorted(moments), node.span.name
        assert node.span.trace_id == root.span.trace_id


def assert_steps(result, names):
    assert list(result.step_timings) == names
    assert min(result.step_timings.values()) > 0
    assert sum(result.step_timings.values()) < result.timings.compute


def failed(root):
    return [n.span.name for n in root.walk() if n.span.status.code == Status.STATUS_CODE_ERROR]


def test_step_timings_reach_every_caller(server, client, root):
    async def asynchronously():
        async with AsyncClient(server.address) as other:
            return [await other.run("clock", X), *[r async for r in other.stream("clock", [X])]]

    served = [client.run("clock", X), *client.stream("clock", [X]), *asyncio.run(asynchronously())]
    for result in served:
        assert_steps(result, ["zero", "clock"])
    for result in [*served, load_pipeline(root / "clock").run(X)]:
        began, ended = result["Out"].data[0]
        assert list(result.step_timings) == ["zero", "clock"]
        assert result.step_timings["clock"] >= (ended - began) / 1e9
    assert [client.run("softmax", X).step_timings for _ in range(4)] == [{}] * 4
    assert next(client.stream("nosuch", [X])).step_timings == {}


def test_call_prints_the_steps_and_sends_its_id(server):
    words = ["call", "clock", "X=[[1,2]]", "--address", server.address]
    document = json.loads(CliRunner().invoke(main, [*words, "--json", "--request-id=cli"]).stdout)
    assert list(document["timings"]) == STAGES[1:]
    steps = logged(server, "slow call", "cli")["steps"]
    assert steps == pytest.approx(document["step_timings"], abs=1e-6)
    table = CliRunner().invoke(main, [*words, "--timings"]).stdout.splitlines()[-6:]
    assert [row.split()[0] for row in table] == [*STAGES[1:4], "zero", "clock", "encode"]


def test_a_pipeline_gives_its_tree_at_true_times(client, collector):
    before = time.time_ns()
    result = client.run("clock", X, request_id="tree")
    after = time.time_ns()
    (tree,) = collector.wait_for("tree")
    assert (tree.span.name, tree.span.kind) == ("run clock", Span.SPAN_KIND_SERVER)
    assert (tree.span.parent_span_id, tree.resource["service.name"]) == (b"", "lodserve")
    assert (tree.names(), tree["compute"].names()) == (STAGES, ["step zero", "step clock"])
    assert failed(tree) == []
    assert_nested(tree)
    step, (began, ended) = tree["compute"]["step clock"], result["Out"].data[0]
    moments = [before, tree.times[0], step.times[0], began, ended, step.times[1], after]
    # The server converts between two clocks, which it cannot read at the same instant.
    assert all(later > earlier - 1e6 for earlier, later in pairwise(moments))
    assert step.seconds == pytest.approx(result.step_timings["clock"], abs=1e-6)


def test_each_call_of_a_batch_has_the_batch_s_steps(server, collector):
    async def both():
        async with AsyncClient(server.address) as other:
            return await asyncio.gather(*(other.run("pairs", X, request_id="two") for _ in "ab"))

    first, second = asyncio.run(both())
    assert first.step_timings == second.step_timings
    assert_steps(first, ["zero", "clock"])
    for tree in collector.wait_for("two", 2):
        assert tree["compute"].names() == ["step zero", "step clock"]
        assert_nested(tree)


def test_steps_that_run_for_each_image_add_up(client, collector):
    result = client.run("each", {"Image": np.zeros((3, 8, 8, 3), np.uint8)}, request_id="each")
    assert_steps(result, ["Image", "small"])
    compute = collector.wait_for("each")[0]["compute"]
    assert compute.names() == ["step Image", *["step small"] * 3]
    total = sum(step.seconds for step in compute.children[1:])
    assert total == pytest.approx(result.step_timings["small"], abs=1e-6)

    client.run("each", {"Image": np.zeros((300, 4, 4, 3), np.uint8)}, request_id="many")
    (tree,) = collector.wait_for("many")
    assert (len(tree["compute"].children), tree.attributes["lodserve.omitted_steps"]) == (256, 45)


def test_fused_steps_have_their_own_times(client):
    lines = Tensor(np.ones((9, 2), np.float32), [[0, 4, 6, 9]])
    assert_steps(client.run("fused", {"X": lines}), ["model", "decode"])


def test_a_frame_that_paused_keeps_all_its_steps(client, collector, root):
    if len(client.status().workers) < 2:
        pytest.skip("needs two cores")

    def frames():
        yield frame(1, HOLD)
        yield frame(1001)
        wait_until((root / "1001.passed").exists)
        client.run("softmax", X)  # It needs the worker that the pause frees.
        (root / "1.go").touch()

    for result in client.stream("log", frames(), request_id="paused"):
        assert_steps(result, STEPS)
    held, paused = collector.wait_for("paused", 2)
    for tree in (held, paused):
        assert tree["compute"].names() == [f"step {name}" for name in STEPS]
        assert tree.attributes["lodserve.stream"] > 0
        assert_nested(tree)
    ahead, released = paused["compute"]["step before"], held["compute"]["step before"]
    assert ahead.times[1] < released.times[1] < paused["compute"]["step log"].times[0]


def test_an_error_marks_where_it_happened(client, collector, server, root):
    with pytest.raises(lodserve.InternalError, match="request id broken"):
        client.run("log", frame(2, FAIL_WITHIN), session="a", request_id="broken")
    (tree,) = collector.wait_for("broken")
    assert failed(tree) == ["run log", "compute", "step log"]
    assert tree.attributes["error.type"] == "INTERNAL"
    assert "step log failed" in tree.span.status.message

    with pytest.raises(lodserve.NotFoundError):
        client.run("nosuch", X, request_id="unknown")
    assert failed(collector.wait_for("unknown")[0]) == ["run (unknown)", "decode"]

    with pytest.raises(lodserve.DeadlineExceededError):
        client.run("log", frame(3, HOLD), session="b", timeout=0.5, request_id="late")
    (tree,) = collector.wait_for("late")
    (root / "3.go").touch()
    assert failed(tree) == ["run log", "compute", "step before"]
    assert_nested(tree)
    assert logged(server, "slow call", "late")["code"] != "OK"


def test_a_call_continues_only_a_valid_and_sampled_trace(server, collector):
    run_with(server, "unsampled", ("traceparent", f"00-{TRACE}-{PARENT}-00"))
    invalid = [f"00-{TRACE}-{'0' * 16}-01", f"ff-{TRACE}-{PARENT}-01", "x" * 4000, ""]
    for header in invalid:
        run_with(server, "invalid", ("traceparent", header))
    valid = ("traceparent", f"00-{TRACE}-{PARENT}-01")
    run_with(server, "bad state", valid, ("tracestate", "NONSENSE"))
    run_with(server, "child", valid, ("tracestate", "a=1"), ("tracestate", "b=2"))

    span = collector.wait_for("child")[0].span
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.trace_state == "a=1,b=2"
    assert collector.find("bad state")[0].span.trace_id.hex() == TRACE
    assert "NONSENSE" not in server.output()
    assert collector.find("unsampled") == []
    fresh = [root.span for root in collector.find("invalid")]
    assert len({span.trace_id.hex() for span in fresh} - {TRACE}) == len(invalid)
    assert not any(span.parent_span_id for span in fresh)


def test_the_clients_pass_on_the_current_span(server, client, collector):
    async def asynchronously():
        async with AsyncClient(server.address) as other:
            await other.run("softmax", X, session="s", request_id="host")
            return [r async for r in other.stream("softmax", [X], request_id="host")]

    with TracerProvider().get_tracer("host").start_as_current_span("work") as span:
        client.run("softmax", X, request_id="host")
        list(client.stream("softmax", [X, X], session="s", request_id="host"))
        asyncio.run(asynchronously())
    parents = [int.from_bytes(t.span.parent_span_id) for t in collector.wait_for("host", 5)]
    assert parents == [span.get_span_context().span_id] * 5


def test_the_open_inference_protocol_s_id_names_a_call(server, collector):
    request = ModelInferRequest(model_name="softmax", id="own\n" + "x" * 99)
    request.inputs.add(name="X", datatype="FP32", shape=[1, 2])
    request.raw_input_contents.append(bytes(8))
    with grpc.insecure_channel(server.address) as channel:
        infer = channel.unary_unary(f"/{oip.SERVICE}/ModelInfer")
        for _ in range(4):  # The later ones skip decoding.
            infer(request.SerializeToString(), metadata=[("x-request-id", "header")])
        with pytest.raises(grpc.RpcError):
            infer(ModelInferRequest(model_name="nosuch", id="lost").SerializeToString())
    assert len(collector.wait_for("own\\n" + "x" * 59, 4)) == 4
    assert logged(server, "call failed", "lost")["code"] == "NOT_FOUND"


def test_a_call_over_http_continues_its_trace(server, collector):
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    headers = {"Traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "http header"}

    def post(body):
        url = f"{server.http_url}/v2/models/clock/infer"
        urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers)).close()

    post(json.dumps({"id": "http body", "inputs": [tensor]}))
    (tree,) = collector.wait_for("http body")
    assert (tree.span.trace_id.hex(), tree.span.parent_span_id.hex()) == (TRACE, PARENT)
    assert (tree.names(), tree["compute"].names()) == (STAGES, ["step zero", "step clock"])
    assert_nested(tree)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        post("{")
    refusal.value.close()
    assert failed(collector.wait_for("http header")[0]) == ["run (unknown)", "receive"]


def test_any_string_may_be_an_id(server, client):
    client.run("softmax", X, request_id="é\n" + "y" * 100_000)
    assert logged(server, "call succeeded", "%C3%A9%0A" + "y" * 55)["target"] == "softmax"
    with pytest.raises(lodserve.InvalidArgumentError, match="request_id = 7, but must be a string"):
        client.run("softmax", X, request_id=7)


def test_a_slow_call_is_logged_with_its_stages(server, client):
    result = client.run("clock", X, request_id="slow")
    event = logged(server, "slow call", "slow")
    assert (event["level"], event["target"], event["code"]) == ("warning", "clock", "OK")
    for stage, seconds in result.timings._asdict().items():
        assert event[f"{stage}_seconds"] == round(seconds, 6)
    assert event["steps"] == {name: round(s, 6) for name, s in result.step_timings.items()}
    events = [json.loads(line) for line in server.output().splitlines() if "slow call" in line]
    assert min(event["seconds"] for event in events) >= 0.009


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_variables_count_and_a_stop_sends_what_waits(collector, protocol):
    env = variables(
        protocol,
        collector.ports[protocol],
        OTEL_EXPORTER_OTLP_HEADERS="x-key=secret",
        OTEL_SERVICE_NAME="gate",
        OTEL_RESOURCE_ATTRIBUTES="site=north",
        OTEL_TRACES_SAMPLER="parentbased_always_off",
    )
    parent = ("traceparent", f"00-{TRACE}-{PARENT}-01")
    with Server(env=env) as server:
        collector.refuses = True
        try:
            for count in (1, 2):
                run_with(server, "refused", parent)
                wait_until(lambda: server.metric("lodserve_dropped_traces_total") == count)  # noqa: B023
        finally:
            collector.refuses = False
        run_with(server, "left out")
        run_with(server, protocol, parent)
        assert server.stop() == 0
        assert server.output().count("traces cannot be sent") == 1
        assert server.output().count("traces are sent again") == 1
    (tree,) = collector.find(protocol)
    assert (tree.names(), tree.headers["x-key"]) == (STAGES, "secret")
    assert (tree.resource["service.name"], tree.resource["site"]) == ("gate", "north")
    assert collector.find("left out") == []


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("listens", [False, True], ids=["dead", "silent"])
def test_a_collector_that_never_answers_holds_up_nothing(tmp_path, protocol, listens):
    write_pipeline(tmp_path / "each", EACH)
    images = {"Image": np.zeros((255, 4, 4, 3), np.uint8)}
    with socket.socket() as hole:
        hole.bind(("127.0.0.1", 0))
        if listens:
            hole.listen()
        # An export that a call or the stop waited for would outlast the test.
        env = variables(protocol, hole.getsockname()[1], OTEL_EXPORTER_OTLP_TIMEOUT="1000000")
        with Server("--pipelines", tmp_path, env=env) as server, Client(server.address) as client:
            for _ in range(70):
                client.run("each", images)
            assert server.metric("lodserve_dropped_traces_total", reason="queue_full") > 0
            assert server.stop() == 0
            log = server.output()
    assert "stopping with traces unsent" in log
    assert log.count("WARNING") <= 2, log
    assert "ERROR" not in log


ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("env", "warning"),
    [
        ({"OTEL_SERVICE_NAME": "gate", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, None),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:1"}, None),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "True"}, None),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, None),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp or none"),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "must be grpc or http/protobuf"),
        (ENDPOINT, "install lodserve with its extra [tracing]"),
    ],
)
def test_what_leaves_tracing_off(monkeypatch, caplog, env, warning):
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    observers = []
    with caplog.at_level(logging.WARNING), tracing(observers, CallStats()):
        assert observers == []
    errors = [record.fields["error"] for record in caplog.records]
    assert len(errors) == bool(warning)
    assert all(warning in error for error in errors)


def test_nothing_imports_opentelemetry_unasked(server):
    script = f"""
import sys, lodserve, lodserve_server.server
lodserve.Client("{server.address}").run("softmax", {X}, request_id="plain")
with lodserve_server.server.tracing([], None):
    assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
