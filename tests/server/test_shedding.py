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
from lodserve_server.overload.admission import Admission, WouldBeLateError
from lodserve_server.overload.memory import Pressure
from lodserve_server.overload.shedding import Shedding
from lodserve_server.settings import Settings
from lodserve_server.transports.grpc.traffic import Traffic
from support.raw import RUN
from support.server import Server, wait_until
from support.slow import slow_call

MB = 10**6
BUSY = lodserve.OverloadedError()
LATE = WouldBeLateError(ahead=5, expected=5, timeout=1)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000)
    monkeypatch.setattr("lodserve_server.overload.shedding.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def admission():
    admission = Admission(SimpleNamespace(size=2), Settings())
    admission.in_flight = 9
    return admission


@pytest.fixture
def shedding(admission, clock):
    return Shedding(admission)


def refused(shedding):
    """Which of these timeouts."""
    return [timeout for timeout in (1.5, 30, None) if shedding.refuses(lambda t=timeout: t)]


@pytest.mark.parametrize(("size", "seconds"), [(100, 0.1), (10 * MB, 2)])
def test_a_refusal_starts_it_for_a_time_that_follows_the_size(shedding, clock, size, seconds):
    assert refused(shedding) == []
    shedding.note_refused(BUSY, size)
    clock.now += seconds - 0.01
    assert refused(shedding) == [1.5, 30, None]
    clock.now += 0.02
    assert refused(shedding) == []


def test_a_hurried_call_sheds_only_its_like(shedding, clock):
    shedding.note_refused(LATE, 60 * MB)
    assert refused(shedding) == [1.5]
    shedding.note_refused(BUSY, 100)
    assert refused(shedding) == [1.5, 30, None]
    clock.now += 1
    assert refused(shedding) == [1.5]


@pytest.mark.parametrize(("calm", "then"), [(0.1, [1.5, 30, None]), (0.3, [])])
def test_a_short_queue_is_let_in_and_ends_it_if_it_lasts(shedding, admission, clock, calm, then):
    shedding.note_refused(BUSY, 60 * MB)
    admission.in_flight = 8
    clock.now += calm
    assert refused(shedding) == []
    admission.in_flight = 9
    assert refused(shedding) == then


def test_the_queue_stays_short_for_a_while_after_memory_was_short(admission, clock):
    readings = iter([Pressure.HIGH, Pressure.HIGH, Pressure.NONE])
    gauge = SimpleNamespace(read=lambda **_: next(readings), note_large_message=lambda: None)
    path = SimpleNamespace(settings=Settings(), admission=admission)
    call = SimpleNamespace(time_remaining=lambda: None)

    async def check():
        traffic = Traffic(path, gauge, asyncio.Event())
        assert "fill its memory" in traffic.refusal(call)[1]
        traffic.note_large_message()
        assert "more calls than" in traffic.refusal(call)[1]
        clock.now += 3
        assert traffic.refusal(call) is None
        traffic.close()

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
        assert server.output().count("refusing calls unread") == 1
        for call in endless:
            call.cancel()
        wait_until(lambda: server.metric("lodserve_in_flight_requests") == 0)
        client.run("softmax", floats(4))
