"""RunStream on the wire, as a generated client sees it."""

import os
import queue
import time

import grpc
import numpy as np
import pytest

from lodserve import Client
from lodserve._messages import decode_reply, encode_request
from lodserve_proto.v1 import inference_pb2 as pb
from support.server import PATIENCE_SECONDS, Server, wait_until
from support.slow import slow_call

METHOD = "/lodserve.v1.InferenceService/RunStream"


def frame(name, inputs, attrs=None, **options):
    tail = pb.RunStreamRequest(**options).SerializeToString()
    return encode_request(name, inputs, attrs, None) + tail


def numbered(number, **options):
    return frame("reshape", {"X": np.float32([number])}, {"shape": [1]}, **options)


class Stream:
    def __init__(self, channel):
        self._outbox = queue.SimpleQueue()
        self.send = self._outbox.put
        self.call = channel.stream_stream(METHOD)(
            iter(self._outbox.get, None), timeout=PATIENCE_SECONDS
        )

    def reply(self):
        return pb.RunStreamResponse.FromString(next(self.call))

    def number(self):
        return decode_reply(next(self.call))["Out"].data[0]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.call.cancel()
        self.send(None)


@pytest.fixture
def stream(server):
    with grpc.insecure_channel(server.address) as channel, Stream(channel) as opened:
        yield opened


def in_flight(server):
    return server.metric("lodserve_in_flight_requests")


@pytest.mark.parametrize(
    ("plain", "streamed"),
    [(pb.RunRequest, pb.RunStreamRequest), (pb.RunResponse, pb.RunStreamResponse)],
)
def test_the_messages_of_a_stream_extend_those_of_run(plain, streamed):
    def fields(message):
        return {(f.number, f.name, f.type) for f in message.DESCRIPTOR.fields if f.number < 8}

    assert fields(plain) == fields(streamed)
    assert all(field.number < 8 for field in plain.DESCRIPTOR.fields)


def test_failed_frames_keep_their_places_and_all_is_counted(server, stream):
    names = ["msg_received", "msg_sent", "handled"]

    def counts():
        return np.array(
            [server.metric(f"grpc_server_{n}_total", grpc_method="RunStream") for n in names]
        )

    before = counts()
    late = frame(*slow_call(), timeout_seconds=0.05)
    for message in [late, numbered(1), b"\xff", frame("nope", {}), numbered(2), None]:
        stream.send(message)
    assert stream.reply().error.code == "DEADLINE_EXCEEDED"
    assert stream.number() == 1
    assert [stream.reply().error.code for _ in range(2)] == ["INVALID_ARGUMENT", "NOT_FOUND"]
    assert stream.number() == 2
    assert list(stream.call) == []
    assert list(counts() - before) == [5, 5, 1]


def test_cancelling_stops_the_frames(server, stream):
    stream.send(frame(*slow_call()))
    wait_until(lambda: in_flight(server) == 1)
    stream.call.cancel()
    wait_until(lambda: in_flight(server) == 0)


@pytest.mark.parametrize(("size", "most"), [(1, 32), (2**21, 5)])
def test_a_stream_is_read_only_so_far_ahead(server, stream, size, most):
    def received():
        return server.metric("grpc_server_msg_received_total", grpc_method="RunStream")

    before = received()
    stream.send(frame(*slow_call()))
    message = frame("sigmoid", {"X": np.zeros(size, np.float32)})
    for _ in range(most + 5):
        stream.send(message)
    wait_until(lambda: received() - before >= most)
    time.sleep(0.2)
    assert received() - before == most


def test_latest_drops_waiting_frames_and_a_stop_answers_the_rest():
    flags = [
        "--cores",
        min(os.sched_getaffinity(0)),
        "--max-queue",
        0,
        "--grace",
        10 * PATIENCE_SECONDS,
    ]
    with (
        Server(*flags) as server,
        grpc.insecure_channel(server.address) as channel,
        Stream(channel) as idle,
        Stream(channel) as stream,
    ):
        # More frames than the queue holds wait in the stream, and none is refused.
        for number in range(50):
            idle.send(numbered(number))
        assert [idle.number() for _ in range(50)] == list(range(50))

        stream.send(frame(*slow_call(), timeout_seconds=1))
        for number in range(4):
            stream.send(numbered(number, latest=True, wants_receipt=number == 3, skipped=10))
        assert stream.reply().receipt
        assert server.metric("lodserve_dropped_frames_total", target="reshape") == 43

        server.process.terminate()
        assert stream.reply().error.code == "DEADLINE_EXCEEDED"
        assert [stream.reply().dropped for _ in range(3)] == [True] * 3
        assert stream.number() == 3
        for ended in (stream, idle):
            assert ended.call.code() == grpc.StatusCode.UNAVAILABLE
            assert ended.call.details() == "the server is stopping"
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert "Traceback" not in server.output()


def test_idle_streams_lock_nothing_out(server):
    def started():
        return server.metric("grpc_server_started_total", grpc_method="RunStream")

    before = started()
    with grpc.insecure_channel(server.address) as channel, Client(server.address) as client:
        streams = [Stream(channel) for _ in range(200)]
        wait_until(lambda: started() - before == 200)
        assert client.health()
        assert client.run("softmax", {"X": [0.0]})["Out"].data == 1
        for number, stream in enumerate(streams):
            with stream:
                stream.send(numbered(number))
                assert stream.number() == number
