"""Stuck workers, failing steps and failed allocations, on a real server."""

import functools
import re
import resource
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import lodserve
from lodserve import Client
from lodserve_proto import oip
from lodserve_proto.oip import oip_pb2
from support.pipelines import many_products, onnx_model, write_gate, write_pipeline
from support.server import LODSERVE, PATIENCE_SECONDS, Server, wait_until

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
MIB = 1 << 20

BATCHING = "batching = { max_size = 2, max_wait_ms = 60000 }\n"
STEP = """
inputs.X = { type = "int64", shape = [-1] }
steps.f = { python = "steps.py:f", inputs.x = "X" }
outputs.Out = "f"
"""
MODEL = """
inputs.X = { type = "int64", shape = [-1] }
steps.f = { model = "model.onnx", input = "X" }
outputs.Out = "f"
"""
MATRIX = """
inputs.X = { type = "float32", shape = [-1, -1] }
steps.note = { python = "steps.py:note", inputs.x = "X" }
steps.f = { model = "model.onnx", input = "note", max_batch = 100000 }
outputs.Out = "f"
"""
RAISED = {
    "SystemExit(__file__)": lodserve.InternalError,
    "KeyboardInterrupt(__file__)": lodserve.InternalError,
    "StopIteration(__file__)": lodserve.InternalError,
    "GeneratorExit(__file__)": lodserve.InternalError,
    "asyncio.CancelledError(__file__)": lodserve.InternalError,
    "TimeoutError(__file__)": lodserve.InternalError,
    "FileNotFoundError(2, 'gone', __file__)": lodserve.InternalError,
    "lodserve.UnavailableError(__file__)": lodserve.InternalError,
    "lodserve.InternalError(__file__)": lodserve.InternalError,
    "Unprintable()": lodserve.InternalError,
    "MemoryError(__file__)": lodserve.OverloadedError,
    "lodserve.InvalidArgumentError('caf\\udce9' * 10_000)": lodserve.InvalidArgumentError,
}
RAISING = f"""
import asyncio, lodserve, numpy

class Unprintable(Exception):
    def __str__(self):
        raise SystemExit

def f(x):
    if x.data.min() < 0:
        raise [{", ".join(RAISED)}][-1 - x.data.min()]
    numpy.ones(x.data.max(), numpy.uint8)
    return x
"""
PORTS = {"x": ("int64", ["N"])}, {"y": ("int64", ["N"])}
# Gives back its input, by way of a tensor with as many elements as the largest value.
HUNGRY_MODEL = onnx_model(
    [
        ("ReduceMax", ["x"], "count", {}),
        ("Expand", ["zero", "count"], "zeros", {}),
        ("ReduceSum", ["zeros"], "sum", {}),
        ("Add", ["x", "sum"], "y", {}),
    ],
    *PORTS,
    zero=np.int64([0]),
)
LOOK_UP_MODEL = onnx_model([("Gather", ["table", "x"], "y", {})], *PORTS, table=np.arange(9))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    for suffix, head in [("", ""), ("-batched", BATCHING)]:
        write_pipeline(root / f"step{suffix}", head + STEP, steps_py=RAISING)
        write_pipeline(root / f"hungry{suffix}", head + MODEL, model_onnx=HUNGRY_MODEL)
        write_pipeline(root / f"look-up{suffix}", head + MODEL, model_onnx=LOOK_UP_MODEL)
    note = f"def note(x):\n    open({str(root)!r} + f'/{{len(x.data)}}.rows', 'w')\n    return x"
    write_pipeline(root / "slow", MATRIX, model_onnx=many_products(2000), steps_py=note)
    write_gate(root)
    return root


@pytest.fixture(scope="module")
def watchdog(tmp_path_factory):
    """Stands in for systemd."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path_factory.mktemp("systemd") / "notify"))
        yield listener


@pytest.fixture(scope="module")
def server(root):
    with Server("--pipelines", root, "--reload-interval", 0) as running:
        yield running
        assert running.stop() == 0


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address, retries=0) as connected:
        yield connected


def failure_of(server, client, target, bad):
    """Of a bad call: alone, and in a batch with a good one."""
    with pytest.raises(lodserve.LodserveError) as alone:
        client.run(target, {"X": [bad]})
    with ThreadPoolExecutor() as threads:
        # A retry of the bad call would wait for a batch of its own.
        batched = threads.submit(run_once, server, f"{target}-batched", bad)
        assert client.run(f"{target}-batched", {"X": [1]})["Out"].data == 1
    code, details = batched.result()
    assert code.name == alone.value.code
    for text in (str(alone.value), details):
        assert not re.search(r"/|Traceback|\.py|\.cc", text), text
    assert client.run(target, {"X": [1]})["Out"].data == 1
    return alone.value


def call_oip(channel, method, request):
    send = channel.unary_unary(f"/{oip.SERVICE}/{method}")
    reply = send(request.SerializeToString(), timeout=PATIENCE_SECONDS)
    return getattr(oip_pb2, f"{method}Response").FromString(reply)


def run_once(server, target, value):
    x = {"name": "X", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [value]}}
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as raised:
        call_oip(channel, "ModelInfer", oip_pb2.ModelInferRequest(model_name=target, inputs=[x]))
    return raised.value.code(), raised.value.details()


@pytest.mark.parametrize("source", RAISED)
def test_whatever_a_step_raises_fails_that_call_alone(server, client, source):
    error = failure_of(server, client, "step", -1 - list(RAISED).index(source))
    assert type(error) is RAISED[source]


def test_a_models_error_fails_that_call_alone(server, client):
    error = failure_of(server, client, "look-up", 99)
    assert type(error) is lodserve.InvalidArgumentError
    assert "Gather node refuses this input: indices element out of data bounds" in str(error)


@contextmanager
def spare_memory(server, size):
    pid = server.process.pid
    mapped = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.prlimit(pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (mapped + size, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, before)


@pytest.mark.parametrize(("target", "count"), [("step", 1024 * MIB), ("hungry", 128 * MIB)])
def test_a_failed_allocation_in_a_pipeline_fails_that_call_alone(server, client, target, count):
    with spare_memory(server, 256 * MIB):
        error = failure_of(server, client, target, count)
    assert (type(error), str(error)) == (
        lodserve.OverloadedError,
        f"{target}: the server is out of memory",
    )


@pytest.mark.parametrize("height", [60 * MIB, 12 * MIB], ids=["reply", "kernel"])
def test_a_failed_allocation_in_an_operator_fails_that_call_alone(height):
    """For each byte of this output, the kernel takes many more for a table of rows."""
    x, attrs = {"X": np.ones((1, 1, 1, 1), np.uint8)}, {"out_w": 1}
    roomy = Server("--max-output-size", "2GiB", "--max-in-flight-size", "2GiB")
    with roomy as server, Client(server.address, retries=0) as client:
        client.run("nearest_interp", x, attrs | {"out_h": 1})
        with spare_memory(server, 40 * MIB):
            with pytest.raises(lodserve.OverloadedError, match=r"the server is out of memory$"):
                client.run("nearest_interp", x, attrs | {"out_h": height})
            assert client.run("nearest_interp", x, attrs | {"out_h": 2})["Out"].data.sum() == 2


def test_a_model_stops_when_its_deadline_passes(server, client, root):
    """Left alone, it would run for many minutes."""
    timeout = 0.1
    while not (root / "2000.rows").exists():
        with pytest.raises(lodserve.DeadlineExceededError):
            client.run(
                "slow", {"X": np.zeros((2000, 2000), np.float32)}, timeout=(timeout := 2 * timeout)
            )
    busy = functools.partial(server.metric, "lodserve_worker_busy_seconds_total")
    wait_until(lambda: busy() == busy())


def test_a_waiting_call_is_dropped_before_it_runs(client, root):
    workers = len(client.status().workers)
    with ThreadPoolExecutor(workers) as threads:
        try:
            for _ in range(workers):
                threads.submit(client.run, "gate", {"X": [1]})
            wait_until(
                lambda: (now := client.status()).in_flight == workers and not now.queue_depth
            )
            with pytest.raises(lodserve.DeadlineExceededError):
                client.run("gate", {"X": [2]}, timeout=0.1)
            wait_until(
                lambda: (now := client.status()).in_flight == workers and not now.queue_depth
            )
        finally:
            (root / "2.go").touch()
            (root / "1.go").touch()
    client.run("gate", {"X": [0]})
    assert not (root / "2.started").exists()


def test_a_stuck_worker_fails_the_checks_until_it_comes_back(tmp_path, watchdog):
    def verdicts():
        return [
            *(health.Check(HealthCheckRequest(service=name)).status == SERVING for name in names),
            call_oip(channel, "ServerLive", oip_pb2.ServerLiveRequest()).live,
            call_oip(channel, "ServerReady", oip_pb2.ServerReadyRequest()).ready,
            not server.metric("lodserve_worker_stuck"),
        ]

    def feeds():
        messages = []
        with suppress(BlockingIOError):
            while True:
                messages.append(watchdog.recv(99, socket.MSG_DONTWAIT))
        return set(messages)

    write_gate(tmp_path)
    names = ["", "liveness", "lodserve.v1.InferenceService"]
    systemd = {"NOTIFY_SOCKET": watchdog.getsockname(), "WATCHDOG_USEC": "200000"}
    with (
        ThreadPoolExecutor() as threads,
        Server("--pipelines", tmp_path, "--stuck-after", 0.2, env=systemd) as server,
        Client(server.address, retries=0) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        health = HealthStub(channel)
        watches = [
            health.Watch(HealthCheckRequest(service=name), timeout=PATIENCE_SECONDS)
            for name in names[:2]
        ]
        assert [next(watch).status for watch in watches] == [SERVING] * 2
        assert all(verdicts())

        call = threads.submit(client.run, "gate", {"X": [1]})
        assert [next(watch).status for watch in watches] == [NOT_SERVING] * 2
        assert feeds() == {b"WATCHDOG=1"}
        assert not any(verdicts())
        told = subprocess.run(
            [*LODSERVE, "health", "--address", server.address], capture_output=True
        )
        assert (told.returncode, b"not serving" in told.stderr) == (1, True)
        wait_until(
            lambda: re.search(r"worker is stuck worker=lodserve-w\d+ target=gate", server.output())
        )
        assert not feeds()

        (tmp_path / "1.go").touch()
        assert call.result()["Out"].data == 1
        assert [next(watch).status for watch in watches] == [SERVING] * 2
        assert all(verdicts())
        wait_until(feeds)

        assert server.stop() == 0
        assert [[reply.status for reply in watch] for watch in watches] == [[NOT_SERVING], []]
