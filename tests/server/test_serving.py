"""The server as a process: start, workers, queue, limits and stop."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import lodserve
from lodserve import Client
from lodserve_kernels import isa
from lodserve_server.cli.serve import serve
from lodserve_server.transports.grpc.listening import listen
from support.server import LODSERVE, Server, wait_until
from support.slow import slow_call

CPU = min(os.sched_getaffinity(0))
TINY = ("softmax", {"X": [1.0]})


@pytest.fixture(scope="module")
def small():
    flags = ["--cores", CPU, "--max-queue", 1, "--max-output-size", "20MiB"]
    with Server(*flags, env={"LODSERVE_MAX_MESSAGE_SIZE": "10MiB"}) as running:
        yield running


def test_the_banner_names_the_instruction_set_the_cores_and_a_call(small):
    for text in (f"kernels  {isa.current()}", f"1 on CPU {CPU}, pinned", "call sequence_softmax"):
        assert text in small.output()


def test_the_worker_alone_is_named_and_pinned(small):
    with Client(small.address) as client:
        (worker,) = client.status().workers
    assert (worker.name, worker.pinned, worker.affinity) == ("lodserve-w0", True, [CPU])
    for task in Path(f"/proc/{small.process.pid}/task").iterdir():
        is_worker = (task / "comm").read_text() == "lodserve-w0\n"
        assert os.sched_getaffinity(int(task.name)) == (
            {CPU} if is_worker else os.sched_getaffinity(0)
        )


def test_a_full_queue_refuses_and_abandoned_work_frees_it(small):
    with Client(small.address, retries=0) as observer, ThreadPoolExecutor() as threads:
        with Client(small.address) as caller:
            abandoned = [threads.submit(caller.run, *slow_call()) for _ in range(2)]
            wait_until(lambda: observer.status().in_flight == 2)
            assert small.metric("lodserve_queue_depth") == 1
            assert observer.health()
            with pytest.raises(lodserve.OverloadedError, match="--max-queue 1"):
                observer.run(*TINY)
        assert all(isinstance(call.exception(), lodserve.CancelledError) for call in abandoned)
        wait_until(lambda: observer.status().in_flight == 0)
        assert observer.run(*TINY)["Out"].data == 1
    assert small.metric("lodserve_requests_total", target="matrix_nms", code="CANCELLED") == 2


def test_a_deadline_ends_a_running_call(small):
    with Client(small.address) as client:
        with pytest.raises(lodserve.DeadlineExceededError):
            client.run(*slow_call(), timeout=0.5)
        assert client.run(*TINY, timeout=None)["Out"].data == 1


@pytest.mark.parametrize(
    ("x", "limit"),
    [
        (np.zeros(11 << 20, np.uint8), "--max-message-size"),
        (np.zeros(3 << 20, np.uint8), "the reply would take 12 MiB"),
        (np.zeros(6 << 20, np.uint8), "the output limit of 20 MiB"),
    ],
)
def test_too_large_a_call_is_refused(small, x, limit):
    with Client(small.address) as client, pytest.raises(lodserve.TooLargeError, match=limit):
        client.run("softmax", {"X": x})


def test_the_default_message_limit_is_64_mib(client):
    x = np.zeros(63 << 20, np.uint8)
    assert (
        client.run("crop", {"X": x}, {"offsets": [1], "shape": [-1]})["Out"].data.size == x.size - 1
    )
    with pytest.raises(lodserve.TooLargeError):
        client.run("crop", {"X": np.zeros(64 << 20, np.uint8)})


def test_health_and_reflection_are_standard(server):
    with grpc.insecure_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = check(health_pb2.HealthCheckRequest(service="lodserve.v1.InferenceService"))
        assert reply.status == reply.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(health_pb2.HealthCheckRequest(service="other"))
        reflected = ProtoReflectionDescriptorDatabase(channel)
        for service in reflected.get_services():
            assert reflected.FindFileContainingSymbol(service).service
        assert "lodserve.v1.InferenceService" in reflected.get_services()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_accepted_calls_and_tells_watchers(number):
    with (
        Server("--no-pin", "--grace", 600) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor() as threads,
    ):
        assert not any(worker.pinned for worker in client.status().workers)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        call = threads.submit(client.run, *slow_call(30_000))
        wait_until(lambda: client.status().in_flight or call.done())
        server.process.send_signal(number)
        assert [reply.status for reply in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        assert call.result()["RoisNum"].data[0] > 0
        assert server.process.wait(60) == 0


def test_a_stop_cancels_what_outlasts_the_grace_time():
    with Server("--grace", 0.1) as server, Client(server.address) as client:
        with ThreadPoolExecutor() as threads:
            call = threads.submit(client.run, *slow_call())
            wait_until(lambda: client.status().in_flight)
            assert server.stop() == 0
        assert isinstance(call.exception(), lodserve.UnavailableError | lodserve.CancelledError)
        assert "Traceback" not in server.output()


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ("--port {port}", {}, "already in use; stop what holds it, or choose another --port"),
        ("--metrics-port {port}", {}, "choose another --metrics-port"),
        ("--cores fast", {}, "fast"),
        ("--max-message-size lots", {}, "not a size"),
        ("", {"LODSERVE_ISA": "mmx"}, "LODSERVE_ISA is 'mmx'"),
    ],
)
def test_a_failed_start_says_why(server, flags, env, message):
    flags = flags.format(port=server.address.rpartition(":")[2]).split()
    env = {**os.environ, "LODSERVE_PORT": "0", "LODSERVE_METRICS_PORT": "0", **env}
    failed = subprocess.run([*LODSERVE, "serve", *flags], env=env, capture_output=True, text=True)
    assert failed.returncode != 0
    assert message in failed.stderr
    assert "Traceback" not in failed.stderr


def test_refused_requests_are_freed_without_the_garbage_collector():
    script = "import gc; gc.disable(); import lodserve_server.__main__"
    x = np.zeros(2 << 20, np.float32)
    with Server(command=[sys.executable, "-c", script]) as server, Client(server.address) as client:
        before = server.metric("process_resident_memory_bytes")
        for _ in range(30):
            with pytest.raises(lodserve.InvalidArgumentError):
                client.run("softmax", {"X": x}, {"axis": 1})
        assert server.metric("process_resident_memory_bytes") - before < 15 * x.nbytes


def test_a_port_taken_on_any_address_of_a_name_is_refused(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        found = [
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            for host in ("127.0.0.2", "127.0.0.1")
        ]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: found)
        with pytest.raises(lodserve.UnavailableError, match="already in use"):
            listen(None, "localhost", port, "--port")


def test_an_ipv6_host_may_be_in_brackets():
    values = serve.make_context("serve", ["--host", "[::1]", "--metrics-host", "::1"]).params
    assert values["host"] == values["metrics_host"] == "::1"
