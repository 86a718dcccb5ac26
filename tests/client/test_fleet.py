import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc

import lodserve
from lodserve import AsyncClient, Client
from lodserve_proto.codec import SERVICE
from lodserve_proto.errors import REASON_KEY
from support.fleet import LARGE, kill_one_and_restart_another, three_servers
from support.server import Server, wait_until
from support.slow import slow_call


@pytest.fixture(params=["Client", "AsyncClient"])
def call(request):
    """Calls one method of a new client."""

    def call_sync(address, method, *args, retries=3, **options):
        with Client(address, retries=retries) as client:
            return getattr(client, method)(*args, **options)

    async def call_async(address, method, *args, retries=3, **options):
        async with AsyncClient(address, retries=retries) as client:
            return await getattr(client, method)(*args, **options)

    if request.param == "Client":
        return call_sync
    return lambda *args, **options: asyncio.run(call_async(*args, **options))


@contextmanager
def scripted(*steps, status="SERVING"):
    """Takes one step per call, then succeeds. Gives its address, and each call's time left."""
    seen = []

    def run(request, context):
        seen.append(context.time_remaining())
        if len(seen) <= len(steps):
            steps[len(seen) - 1](context)
        return b""

    checks = health.HealthServicer()
    checks.set("", status)
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads)
        methods = {"Run": grpc.unary_unary_rpc_method_handler(run)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", seen
        finally:
            server.stop(None).wait()


def fail(code):
    return lambda context: context.abort(grpc.StatusCode[code], "scripted")


def busy(pushback="1", reason="overloaded"):
    def refuse(context):
        context.set_trailing_metadata([(REASON_KEY, reason), ("grpc-retry-pushback-ms", pushback)])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "scripted")

    return refuse


def break_off_the_reply(context):
    context.send_initial_metadata(())
    time.sleep(0.3)
    context.abort(grpc.StatusCode.UNAVAILABLE, "scripted")


def test_killing_one_server_and_restarting_another_fails_no_call():
    with three_servers() as servers:
        kill_one_and_restart_another([server.address for server in servers], servers)


def test_grpc_retries_a_large_request(call):
    with scripted(fail("UNAVAILABLE"), fail("CANCELLED")) as (address, seen):
        call(address, "run", "softmax", {"X": LARGE})
    assert len(seen) == 3


def test_a_reply_that_breaks_off_is_asked_for_again_within_the_timeout(call):
    with scripted(break_off_the_reply) as (address, seen):
        call(address, "run", "softmax", {}, timeout=5)
    assert len(seen) == 2
    assert seen[1] < 4.95  # gRPC rounds timeouts up by a few percent.


def test_retries_end(call):
    with (
        scripted(*[fail("UNAVAILABLE")] * 10) as (address, seen),
        pytest.raises(lodserve.UnavailableError),
    ):
        call(address, "run", "softmax", {})
    assert len(seen) == 6


def test_a_busy_server_is_asked_again_after_its_pushback(call):
    with scripted(busy("300"), busy()) as (address, seen):
        call(address, "run", "softmax", {}, timeout=9)
    assert len(seen) == 3
    assert seen[1] < 8.8  # gRPC rounds timeouts up a little.


@pytest.mark.parametrize(
    ("pushback", "options", "sent"),
    [
        ("1", {}, 4),
        ("1", {"retries": 0}, 1),
        ("-1", {}, 1),
        ("60000", {"timeout": None}, 1),
        ("9000", {"timeout": 8}, 1),
    ],
)
def test_retries_of_a_busy_server_end(call, pushback, options, sent):
    with (
        scripted(*[busy(pushback)] * 9) as (address, seen),
        pytest.raises(lodserve.OverloadedError),
    ):
        call(address, "run", "softmax", {}, **options)
    assert len(seen) == sent


def test_a_call_that_is_turned_away_is_retried_as_busy(call):
    turned_away = [lambda context: context.cancel()] * 7  # One more than a lost server gets.
    with scripted(*turned_away) as (address, seen):
        call(address, "run", "softmax", {})
    assert len(seen) == 8
    with scripted(*turned_away) as (address, _), pytest.raises(lodserve.OverloadedError):
        call(address, "run", "softmax", {}, retries=0)


def test_a_server_that_refuses_before_its_health_changes_fails_no_call(server):
    with (
        scripted(*[fail("UNAVAILABLE")] * 1000) as (address, seen),
        Client([address, server.address]) as client,
    ):
        wait_until(lambda: answers(client))
        while len(seen) < 20:
            assert client.run("softmax", {"X": [1]})["Out"].data == 1


def answers(client):
    with suppress(lodserve.UnavailableError):
        return client.run("softmax", {"X": [1]})


def test_both_clients_recover_after_a_restart():
    async def answers_async(client):
        with suppress(lodserve.UnavailableError):
            (result,) = [each async for each in client.stream("softmax", [{"X": [1]}])]
            return result

    async def connect(address):
        return AsyncClient(address)

    with Server() as first, Client(first.address) as client, asyncio.Runner() as loop:
        other = loop.run(connect(first.address))
        tries = [lambda: answers(client), lambda: loop.run(answers_async(other))]
        assert all(attempt() for attempt in tries)
        first.process.kill()
        first.process.wait()
        assert not any(attempt() for attempt in tries)
        with Server("--port", first.address.rpartition(":")[2]), Client(first.address) as new:
            assert new.health()  # At once: it inherits no failed connection.
            for attempt in tries:
                assert wait_until(attempt)["Out"].data == 1
            assert loop.run(other.health())
        loop.run(other.close())


@pytest.mark.parametrize("refusal", [fail("RESOURCE_EXHAUSTED"), busy(reason="too-large")])
def test_a_call_that_is_too_large_is_sent_once(call, refusal):
    with (
        scripted(refusal) as (address, seen),
        pytest.raises(lodserve.TooLargeError),
    ):
        call(address, "run", "softmax", {})
    assert len(seen) == 1


def test_a_server_that_is_not_serving_gets_no_call(call, server):
    with scripted(status="NOT_SERVING") as (address, seen):
        assert call(address, "health") is False
        assert call([address, server.address], "health") is True
        with Client([address, server.address]) as client:
            for _ in range(10):
                assert client.run("softmax", {"X": [1]})["Out"].data == 1
    assert not seen


def test_a_stopping_server_is_not_healthy_and_fails_no_call_of_a_fleet(server):
    steady = server.address

    def healthy():
        try:
            return client.health()
        except lodserve.UnavailableError:
            return False

    with Server() as server, ThreadPoolExecutor() as threads, Client(server.address) as client:
        running = threads.submit(client.run, *slow_call())
        wait_until(lambda: client.status().in_flight)
        with Client([server.address, steady]) as fleet:
            wait_until(lambda: fleet.status().in_flight)
            server.process.terminate()
            wait_until(lambda: fleet.run("softmax", {"X": [1]}) and not healthy())
            for _ in range(10):
                assert fleet.run("softmax", {"X": [1]})["Out"].data == 1
        assert not running.done()
