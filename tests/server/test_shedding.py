"""Calls that are refused unread."""

import asyncio
import os
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import lodserve
from lodserve import Client
from lodserve._messages import encode_request
from lodserve_server.overload.memory import Pressure
from lodserve_server.overload.shedding import Shedding
from support.backend import Link, backend
from support.raw import RUN
from support.server import Server, wait_until
from support.slow import slow_call

MB = 10**6


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000)
    monkeypatch.setattr("lodserve_server.overload.shedding.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def shedding(clock):
    return Shedding()


def refused(shedding, calls_per_worker=4.5):
    """Which of these timeouts."""
    return [timeout for timeout in (1.5, 30, None) if shedding.refuses(calls_per_worker, timeout)]


@pytest.mark.parametrize(("size", "seconds"), [(100, 0.1), (10 * MB, 2)])
def test_a_refusal_starts_it_for_a_time_that_follows_the_size(shedding, clock, size, seconds):
    assert refused(shedding) == []
    shedding.note_refused(size)
    clock.now += seconds - 0.01
    assert refused(shedding) == [1.5, 30, None]
    clock.now += 0.02
    assert refused(shedding) == []


def test_a_hurried_call_sheds_only_its_like(shedding, clock):
    shedding.note_refused(60 * MB, timeout=1)
    assert refused(shedding) == [1.5]
    shedding.note_refused(100)
    assert refused(shedding) == [1.5, 30, None]
    clock.now += 1
    assert refused(shedding) == [1.5]


@pytest.mark.parametrize(("calm", "then"), [(0.1, [1.5, 30, None]), (0.3, [])])
def test_a_short_queue_is_let_in_and_ends_it_if_it_lasts(shedding, clock, calm, then):
    shedding.note_refused(60 * MB)
    clock.now += calm
    assert refused(shedding, calls_per_worker=4) == []
    assert refused(shedding) == then


def fill(gate, calls, caller=""):
    for _ in range(calls):
        gate.enter_call(Link(caller=caller)).admit(0)


def test_the_queue_stays_short_for_a_while_after_memory_was_short(clock):
    async def check():
        with backend() as server:
            fill(server.gate, 5)
            for pressure, why in [(Pressure.HIGH, "its memory"), (Pressure.NONE, "more calls")]:
                server.gauge.read = lambda pressure=pressure, **_: pressure
                with server.gate.enter_query(Link(bytes(5 * MB))) as large:
                    await large.receive()  # A large message makes the gate look at once.
                with pytest.raises(lodserve.OverloadedError, match=why):
                    server.gate.enter_call(Link())
            clock.now += 3
            server.gate.enter_call(Link())

    asyncio.run(check())


def test_a_caller_that_fills_the_queue_leaves_room_for_small_calls_of_others(clock):
    async def call(gate, caller, size):
        with gate.enter_call(Link(bytes(size), caller)) as ticket:
            await ticket.receive()
            ticket.admit(0)

    async def check():
        with backend(max_queue=32) as server:
            fill(server.gate, 33, "greedy")
            with pytest.raises(lodserve.OverloadedError, match="its queue is full"):
                await call(server.gate, "greedy", MB)
            with pytest.raises(lodserve.OverloadedError, match="more calls than"):
                await call(server.gate, "greedy", 100)
            await call(server.gate, "modest", 100)
            clock.now += 0.001
            await call(server.gate, "modest", MB)
            with pytest.raises(lodserve.OverloadedError, match="more calls than"):
                await call(server.gate, "modest", MB)
            clock.now += 1
            fill(server.gate, 2, "modest")
            with pytest.raises(lodserve.OverloadedError, match="its queue is full"):
                await call(server.gate, "another", 100)

    asyncio.run(check())


def floats(size):
    return {"X": np.zeros(size // 4, np.float32)}


def test_calls_shed_unread_are_busy_counted_and_logged_once():
    with (
        Server("--max-queue", 8, "--cores", min(os.sched_getaffinity(0))) as server,
        grpc.insecure_channel(server.address) as channel,
        Client(server.address, retries=0) as client,
    ):
        run = channel.unary_unary(RUN)
        endless = [run.future(encode_request(*slow_call(), None)) for _ in range(9)]
        wait_until(lambda: server.metric("lodserve_in_flight_requests") == 9)
        with pytest.raises(lodserve.OverloadedError, match="its queue is full"):
            client.run("softmax", floats(60 * MB))
        for _ in range(3):
            with pytest.raises(lodserve.OverloadedError, match="more calls than --max-queue"):
                client.run("softmax", floats(4))
        with pytest.raises(lodserve.OverloadedError, match="more calls than --max-queue"):
            list(client.stream("softmax", [floats(4)]))
        assert server.metric("lodserve_requests_total", code="RESOURCE_EXHAUSTED") == 4
        wait_until(lambda: server.output().count("refusing calls unread") == 1)
        for call in endless:
            call.cancel()
        wait_until(lambda: server.metric("lodserve_in_flight_requests") == 0)
        client.run("softmax", floats(4))
