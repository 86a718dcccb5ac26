"""A real server's refusals: for the bytes in flight, and while it is stopping."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import lodserve
from lodserve import Client
from lodserve._messages import encode_request
from lodserve_server.machine.defaults import defaults_for
from lodserve_server.settings import Settings
from support.raw import RUN, RawConnection
from support.server import Server, wait_until
from support.slow import slow_call

MIB = 1 << 20


def floats(size):
    return {"X": np.zeros(size // 4, np.float32)}


def test_bytes_in_flight_tell_too_large_from_busy():
    with (
        Server("--max-in-flight-size", "5MiB", "--client-timeout", 600) as server,
        Client(server.address, retries=0) as client,
    ):
        with pytest.raises(lodserve.TooLargeError, match="--max-in-flight-size is 5"):
            client.run("softmax", floats(3 * MIB))
        with RawConnection(server.address) as raw:
            raw.send(raw.open(RUN), encode_request("softmax", floats(2 * MIB), None, None))
            wait_until(lambda: server.metric("lodserve_requests_total", code="OK"))
            with pytest.raises(lodserve.OverloadedError, match="--max-in-flight-size is 5"):
                client.run("softmax", floats(2 * MIB))
            client.run("softmax", floats(MIB))
        wait_until(lambda: server.metric("lodserve_in_flight_bytes") == 0)
        client.run("softmax", floats(2 * MIB))
        results = list(client.stream("softmax", [floats(MIB // 2)] * 40))
        assert [result["Out"].data.size for result in results] == [MIB // 8] * 40
        wait_until(lambda: server.metric("lodserve_in_flight_bytes") == 0)


def test_a_stopping_server_reports_so_and_refuses_new_calls_until_it_is_drained():
    with (
        Server("--grace", 600) as server,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor() as threads,
    ):
        run, health = channel.unary_unary(RUN), health_pb2_grpc.HealthStub(channel)
        endless = run.future(encode_request(*slow_call(), None))
        wait_until(lambda: server.metric("lodserve_in_flight_requests"))
        stopped = threads.submit(server.stop)
        not_serving = health_pb2.HealthCheckResponse.NOT_SERVING
        wait_until(lambda: health.Check(health_pb2.HealthCheckRequest()).status == not_serving)
        refused = run.future(encode_request("softmax", floats(4), None, None))
        assert refused.code() == grpc.StatusCode.UNAVAILABLE
        assert not endless.done()
        endless.cancel()
        assert stopped.result() == 0


def test_a_huge_query_is_refused_unparsed(client):
    with pytest.raises(lodserve.TooLargeError, match="DescribeRequest"):
        client.describe("x" * 2 * MIB)


def test_defaults_shrink_only_on_a_small_box():
    assert defaults_for(1024 * MIB, workers=4) == {
        "max_message_size": 64 * MIB,
        "max_output_size": 128 * MIB,
        "max_image_pixels": 13_421_772,
    }
    assert Settings(**defaults_for(8192 * MIB, workers=4)) == Settings()
