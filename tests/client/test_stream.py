"""`stream`, with every test run on both clients."""

import asyncio
import itertools
import socket
import threading
import time
from contextlib import aclosing, closing

import numpy as np
import pytest

import lodserve
from lodserve import AsyncClient, Client
from lodserve._frames import StreamState
from lodserve_proto.v1 import inference_pb2 as pb
from support.server import Server, wait_until
from support.slow import slow_call

SHAPE = {"shape": [-1]}


def numbered(numbers, size=1):
    return ({"X": np.full(size, number, np.int32)} for number in numbers)


def threaded(address, visit, *args, client_timeout=30, **options):
    with (
        Client(address, timeout=client_timeout) as client,
        closing(client.stream(*args, **options)) as results,
    ):
        for result in results:
            if visit(result):
                break


def awaited(address, visit, name, frames, *args, client_timeout=30, **options):
    async def source():
        while (inputs := await asyncio.to_thread(next, frames, None)) is not None:
            yield inputs

    async def main():
        given = source() if hasattr(frames, "__next__") else frames
        async with (
            AsyncClient(address, timeout=client_timeout) as client,
            aclosing(client.stream(name, given, *args, **options)) as results,
        ):
            async for result in results:
                if await asyncio.to_thread(visit, result):
                    break

    asyncio.run(main())


@pytest.fixture(params=[threaded, awaited])
def stream(request):
    """Streams, and calls `visit` on each result until that gives something true."""
    return request.param


def test_results_come_in_order_and_a_bad_frame_fails_alone(stream, server):
    frames = list(numbered(range(100)))
    frames[0], frames[40], frames[41], frames[99] = {"X": object()}, {}, 7, {"X": object()}
    results = []
    stream(server.address, results.append, "reshape", frames, SHAPE)
    assert [result.index for result in results] == list(range(100))
    for result in results:
        if result.index in (0, 40, 41, 99):
            assert isinstance(result.error, lodserve.InvalidArgumentError)
            with pytest.raises(lodserve.InvalidArgumentError, match="reshape: "):
                result["Out"]
        else:
            assert (result.error, result.dropped) == (None, False)
            assert result["Out"].data == result.index
            assert result.timings.decode > 0


@pytest.mark.parametrize("latest", [False, True])
def test_an_error_of_the_source_follows_the_results_before_it(stream, server, latest):
    def camera():
        yield from numbered(range(3))
        raise OSError("unplugged")

    results = []
    with pytest.raises(OSError, match="unplugged"):
        stream(server.address, results.append, "reshape", camera(), SHAPE, latest=latest)
    assert len(results) == 3
    assert results[2]["Out"].data == 2
    stream(server.address, pytest.fail, "reshape", [], SHAPE, latest=latest)


@pytest.mark.parametrize("latest", [False, True])
def test_leaving_the_loop_stops_the_work(stream, server, latest):
    name, inputs, attrs = slow_call()
    frames = itertools.chain([slow_call(4)[1]], itertools.repeat(inputs))

    def leave(result):
        return wait_until(lambda: server.metric("lodserve_in_flight_requests"))

    if latest:  # The next frame leaves only while the loop reads.
        frames = itertools.chain([inputs, {"X": object()}], frames)
        stream(server.address, lambda _: True, name, frames, attrs, latest=True, timeout=0.05)
    else:
        stream(server.address, leave, name, frames, attrs)
    wait_until(lambda: not server.metric("lodserve_in_flight_requests"))
    wait_until(lambda: all(thread.name != "lodserve-frames" for thread in threading.enumerate()))


@pytest.mark.parametrize(("size", "window"), [(1, 32), (2**21, 4)])
def test_a_slow_consumer_holds_the_source_back(stream, server, size, window):
    taken = itertools.count()

    def linger(result):
        time.sleep(0.2)
        return True

    stream(server.address, linger, "reshape", numbered(taken, size), SHAPE)
    assert next(taken) <= window + 1


def test_the_timeout_limits_frames_and_not_the_stream(stream, server):
    name, inputs, attrs = slow_call(100_000)
    results = []
    stream(server.address, results.append, name, [inputs, {}], attrs, client_timeout=0.05)
    assert isinstance(results[0].error, lodserve.DeadlineExceededError)
    assert len(results) == 2


def test_latest_tells_and_counts_what_it_drops(stream, server):
    def dropped():
        return server.metric("lodserve_dropped_frames_total", target="reshape")

    before, results = dropped(), []
    stream(server.address, results.append, "reshape", [*numbered(range(300))], SHAPE, latest=True)
    assert [result.index for result in results] == list(range(300))
    served = [result for result in results if not result.dropped]
    assert all(result["Out"].data == result.index for result in served)
    assert served[-1].index == 299
    assert dropped() - before == 300 - len(served)


def test_latest_holds_only_the_newest_frame_until_the_receipt():
    state = StreamState("reshape", SHAPE, None, None, None, latest=True)
    frames = [*numbered(range(4)), {"X": object()}, *numbered([5])]
    assert [bool(state.offer(inputs)) for inputs in frames] == [True] + [False] * 5
    sent = pb.RunStreamRequest.FromString(
        state.receive(pb.RunStreamResponse(receipt=True).SerializeToString())
    )
    assert (sent.inputs[0].raw_data, sent.skipped) == (np.int32(5).tobytes(), 3)
    state.receive(b"")
    results = list(iter(state.take, None))
    assert [result.dropped for result in results] == [False, True, True, True, False]
    with pytest.raises(KeyError, match="frame 1 was dropped"):
        results[1]["Out"]


def test_what_ends_a_stream_is_a_typed_error(stream):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(lodserve.InvalidArgumentError, match="frames is of type dict"):
            stream(address, pytest.fail, "reshape", {"X": [1]}, SHAPE)
        with pytest.raises(lodserve.UnavailableError):
            stream(address, pytest.fail, "reshape", numbered(itertools.count()), SHAPE)

    def stop(result):
        assert result["Out"].data == result.index
        if result.index == 50:
            server.process.terminate()

    with Server("--max-message-size", "8KiB") as server:
        # The larger ones are still being written when the stream ends.
        for size in [2**12, 2**18, 2**22] * 3:
            with pytest.raises(lodserve.TooLargeError, match="--max-message-size"):
                stream(server.address, pytest.fail, "reshape", numbered([0, 1], size), SHAPE)
        with pytest.raises(lodserve.UnavailableError):
            stream(server.address, stop, "reshape", numbered(itertools.count()), SHAPE)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.output()


def test_shared_arrays_are_named_rather_than_sent():
    with (
        Server("--shared-memory") as server,
        Client(server.address) as client,
        client.shared_array((3, 10_000), "int32") as ring,
    ):
        ring[:] = [[1], [2], [3]]
        results = client.stream("reshape", ({"X": row} for row in ring), SHAPE)
        np.testing.assert_array_equal([result["Out"].data for result in results], ring)
        assert server.metric("lodserve_received_bytes_total") < 1000
