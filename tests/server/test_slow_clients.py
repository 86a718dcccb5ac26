"""Clients that stall hold no worker, only so much memory, and are dropped."""

import threading
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

import lodserve
from lodserve import Client
from lodserve._messages import encode_request
from support.memory import peak_resident
from support.raw import RUN, RUN_STREAM, RawConnection
from support.server import Server, wait_until

MIB = 1 << 20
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
        ("/grpc.health.v1.Health/Watch", "slow_request", "--client-timeout"),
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
