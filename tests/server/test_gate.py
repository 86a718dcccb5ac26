"""Tickets free whatever they hold, however their calls end."""

import asyncio

import pytest

import lodserve
from support.backend import Link, backend

MIB = 1 << 20


def held(gate):
    return gate.in_flight, gate.bytes, gate.streams, gate.clients.is_waiting()


def play(scenario):
    async def main():
        with backend(max_in_flight_size=MIB) as server:
            await scenario(server.gate)
            assert held(server.gate) == (0, 0, 0, False)
            await asyncio.wait_for(server.gate.drained(), 10)

    asyncio.run(main())


def test_a_reply_is_held_until_it_has_left():
    async def scenario(gate):
        with gate.enter_call(Link(b"request")) as ticket:
            await ticket.receive()
            ticket.admit(0)
            ticket.reserve(1000)
            assert held(gate) == (1, 1000, 0, False)
            ticket.reply_with(b"reply")
        assert held(gate) == (0, 5, 0, True)
        await asyncio.sleep(0)

    play(scenario)


def test_a_refused_call_frees_its_place():
    async def scenario(gate):
        with gate.enter_call(Link()) as first, gate.enter_call(Link()) as second:
            first.reserve(MIB // 2)
            second.admit(0)
            with pytest.raises(lodserve.TooLargeError):
                second.reserve(MIB + 1)
            with pytest.raises(lodserve.OverloadedError, match=r"other calls hold 512"):
                second.reserve(MIB)

    play(scenario)


def test_a_stream_frees_its_frames():
    async def scenario(gate):
        with gate.enter_stream(link := Link()) as stream:
            frames = [stream.for_frame(link.call.for_frame(1, None), 10) for _ in range(3)]
            frames[0].admit(0)
            frames[0].reserve(100)
            assert held(gate) == (1, 120, 1, False)

    play(scenario)


def test_a_call_that_would_wait_for_half_its_time_is_refused():
    async def scenario(gate):
        for timeout in (None, 100):
            with gate.enter_call(Link(timeout=timeout)) as ticket:
                ticket.admit(40)
        with (
            gate.enter_call(Link(timeout=70.4)) as ticket,
            pytest.raises(lodserve.OverloadedError, match=r"about 40 s of the \d+ s"),
        ):
            ticket.admit(40)

    play(scenario)
