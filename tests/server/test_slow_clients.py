"""Clients that stall hold no worker, only so much memory, and are dropped."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import lodserve
from lodserve import AsyncClient, Client
from lodserve._messages import encode_request
from lodserve_server.overload import memory
from lodserve_server.overload.working_memory import WorkingMemory
from support.memory import peak_resident
from support.pipelines import write_gate, write_pipeline
from support.raw import RUN, RUN_STREAM, RawConnection
from support.server import Server, wait_until
from support.slow import slow_call

MIB = 1 << 20
WATCH = "/grpc.health.v1.Health/Watch"
X = {"X": np.zeros(4, np.float32)}


def dropped(server, reason):
    return server.metric("lodserve_dropped_clients_total", reason=reason)


@contextmanager
def silent_call(server, path):
    """A call that sends its headers and nothing more."""
    release = threading.Event()
    with grpc.insecure_channel(server.address) as channel:
        try:
            yield channel.stream_stream(path)(iter(release.wait, True))
        finally:
            release.set()


@pytest.fixture(scope="module")
def impatient():
    with Server("--client-timeout", 1, "--idle-timeout", 1) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.output()


def test_stalled_uploads_and_idle_streams_leave_the_server_free():
    with (
        Server("--max-streams", 200, "--max-queue", 0, "--client-timeout", 600) as server,
        Client(server.address, retries=0) as client,
    ):
        with RawConnection(server.address) as raw:
            for _ in range(200):
                raw.send(raw.open(RUN), bytes(1000), declared=50 * MIB)
                raw.open(RUN_STREAM)
            wait_until(lambda: server.metric("lodserve_open_streams") == 200)
            assert client.health()
            assert client.run("softmax", X)["Out"].data.sum() == 1
            assert client.status().in_flight == 0
            with pytest.raises(lodserve.OverloadedError, match="--max-streams 200"):
                next(client.stream("softmax", [X]))
        wait_until(lambda: server.metric("lodserve_open_streams") == 0)
        assert len(list(client.stream("softmax", [X]))) == 1
        assert "Traceback" not in server.output()


@pytest.mark.parametrize(
    ("path", "reason", "flag"),
    [
        (RUN, "slow_request", "--client-timeout"),
        (WATCH, "slow_request", "--client-timeout"),
        (RUN_STREAM, "idle_stream", "--idle-timeout"),
    ],
)
def test_a_silent_call_is_dropped(impatient, path, reason, flag):
    before = dropped(impatient, reason)
    with silent_call(impatient, path) as call:
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert flag in call.details()
    assert dropped(impatient, reason) == before + 1


def test_a_call_without_a_message_is_answered(server):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_unary(RUN).future(iter([]))
        assert call.code() == grpc.StatusCode.CANCELLED
        assert "no request came" in call.details()


@pytest.mark.parametrize("path", [RUN, RUN_STREAM])
def test_a_reply_that_is_never_read_is_given_up(impatient, path):
    request = encode_request("softmax", {"X": np.zeros(MIB // 8, np.float32)}, None, None)
    before = dropped(impatient, "unread_reply")
    with RawConnection(impatient.address) as raw:
        raw.send(stream := raw.open(path), request)
        with pytest.raises(ConnectionError):
            raw.wait_for_end([stream])
    assert dropped(impatient, "unread_reply") == before + 1
    wait_until(lambda: impatient.metric("lodserve_in_flight_bytes") == 0)


def test_unfinished_uploads_cannot_fill_the_memory():
    flags = ("--max-in-flight-size", "64MiB", "--client-timeout", 600)
    with Server(*flags) as server, Client(server.address, retries=0) as client:
        before = peak_resident(server.process.pid)
        with RawConnection(server.address) as raw:
            for stream in [raw.open(RUN) for _ in range(40)]:
                raw.send(stream, bytes(20 * MIB), declared=21 * MIB)
            assert client.health()
        assert dropped(server, "memory") > 0
        assert peak_resident(server.process.pid) - before < 400 * MIB
        wait_until(lambda: _answers(client))


def test_frames_that_pile_up_slowly_never_pass_for_the_size_at_rest(monkeypatch):
    used = 100 * MIB
    monkeypatch.setattr(memory, "memory_limit", lambda: 500 * MIB)
    monkeypatch.setattr(memory, "allocated_bytes", lambda: None)
    monkeypatch.setattr(memory.MemoryGauge, "_resident", lambda _: used)
    gauge = memory.MemoryGauge(128 * MIB, WorkingMemory(SimpleNamespace(size=1)))
    for used in range(100 * MIB, 400 * MIB, 4 * MIB):
        gauge.read(quiet=True, streaming=True)
        expected = memory.Pressure.CRITICAL if used > 300 * MIB else memory.Pressure.NONE
        assert gauge.read(quiet=True, streaming=True) == expected
    assert gauge.read(quiet=True, streaming=False) == memory.Pressure.NONE


def test_counted_messages_are_no_reason_to_cut_streams_off(monkeypatch):
    used = 100 * MIB
    monkeypatch.setattr(memory, "memory_limit", lambda: 500 * MIB)
    monkeypatch.setattr(memory.MemoryGauge, "_resident", lambda _: used)
    gauge = memory.MemoryGauge(128 * MIB, WorkingMemory(SimpleNamespace(size=1)))
    used = 350 * MIB
    assert gauge.read(quiet=False, streaming=True) == memory.Pressure.CRITICAL
    gauge.working.message_bytes = lambda: 60 * MIB
    assert gauge.read(quiet=False, streaming=True) == memory.Pressure.SEVERE


def test_a_large_pipeline_that_loads_beside_a_busy_stream_shuts_no_one_out(tmp_path):
    write_gate(tmp_path)
    flags = ("--pipelines", tmp_path, "--max-in-flight-size", "64MiB", "--reload-interval", 0.05)
    text = """
        inputs.X = "float32"
        steps.same = { python = "large.py:same", inputs.x = "X" }
        outputs.Out = "same"
    """
    code = "WEIGHTS = b'x' * (150 << 20)\ndef same(x): return x"
    with (
        Server(*flags) as server,
        Client(server.address, retries=0) as client,
        RawConnection(server.address) as raw,
    ):
        raw.send(raw.open(RUN_STREAM), encode_request("gate", {"X": np.float32([1])}, None, None))
        wait_until((tmp_path / "1.started").exists)
        write_pipeline(tmp_path / "large", text, large_py=code)
        wait_until(lambda: "large" in [target.name for target in client.targets()])
        for _ in range(20):  # Some come after the gauge's next reading.
            wait_until(lambda: _is_admitted(client))
        assert server.metric("lodserve_open_streams") == 1


def _is_admitted(client):
    """Asks for no work, as the only worker may be held."""
    with pytest.raises((lodserve.NotFoundError, lodserve.OverloadedError)) as refusal:
        client.run("nothing", X)
    return refusal.type is lodserve.NotFoundError


def test_an_async_stream_refused_in_the_middle_of_a_write_says_busy():
    async def use(address):
        async with AsyncClient(address) as client:
            for _ in range(30):
                with pytest.raises(lodserve.OverloadedError, match="--max-streams 1"):
                    await anext(client.stream("softmax", [{"X": np.zeros(MIB // 4, "f")}] * 3))

    with Server("--max-streams", 1) as server, RawConnection(server.address) as raw:
        raw.open(RUN_STREAM)
        wait_until(lambda: server.metric("lodserve_open_streams"))
        asyncio.run(use(server.address))


def test_watchers_are_bounded_and_cannot_lock_clients_out():
    with Server() as server, grpc.insecure_channel(server.address) as channel:
        watch = channel.unary_stream(WATCH)
        with RawConnection(server.address) as raw:
            for count in (512, 1024):  # gRPC itself refuses a burst of over a thousand calls.
                for _ in range(512):
                    raw.send(raw.open(WATCH), b"")
                wait_until(lambda n=count: server.metric("grpc_server_msg_sent_total") == n)
            assert watch(b"").code() == grpc.StatusCode.UNIMPLEMENTED
            with Client(server.address) as client:
                assert client.run("softmax", X)["Out"].data.sum() == 1
        wait_until(lambda: _can_watch(watch))
        assert "Traceback" not in server.output()


def _can_watch(watch):
    with suppress(grpc.RpcError):
        return next(watch(b""))


def _answers(client):
    try:
        return client.run("softmax", X)
    except lodserve.OverloadedError:
        return None


def test_a_compressed_message_is_held_to_the_limit_too():
    with Server("--max-message-size", "1MiB") as server:
        before = peak_resident(server.process.pid)
        with grpc.insecure_channel(server.address, compression=grpc.Compression.Gzip) as channel:
            call = channel.unary_unary(RUN).future(bytes(128 * MIB))
            assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert peak_resident(server.process.pid) - before < 64 * MIB


def test_a_stream_that_waits_for_its_answer_is_not_idle(impatient):
    release = threading.Event()
    name, inputs, attrs = slow_call()

    def frames():
        yield inputs
        release.wait()

    with Client(impatient.address) as client:
        try:
            result = next(client.stream(name, frames(), attrs, timeout=1.5))
        finally:
            release.set()
    assert "the frame's timeout" in str(result.error)


def test_freed_memory_is_kept_only_while_large_messages_come(monkeypatch):
    periods, released = iter(["large", "small", "large", "large", "small"]), []
    passed = []

    async def period(_):
        if (kind := next(periods, None)) is None:
            raise asyncio.CancelledError
        passed.append(kind)
        if kind == "large":
            gauge.note_large_message(5 * MIB)

    monkeypatch.setattr(memory, "asyncio", SimpleNamespace(sleep=period))
    monkeypatch.setattr(memory, "release_free_memory", lambda: released.append(len(passed)))
    gauge = memory.MemoryGauge(128 * MIB, WorkingMemory(SimpleNamespace(size=1)))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(gauge.keep_tidy())
    assert released == [2, 5]
