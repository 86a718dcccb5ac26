"""The behaviours of bare grpcio that the server's `internals` module depends on.

If one of these tests fails after an upgrade, mend or remove the workaround that it covers.
"""

import asyncio
import ctypes
import gc
import logging
from contextlib import asynccontextmanager, suppress

import grpc
import pytest
import uvloop

from lodserve_server.transports.grpc.internals import (
    after_reply,
    hang_up,
    hide_lost_replies,
    reading_handler,
    uninterrupted,
)

MIB = 2**20
# With these options, a peer that does not read lets only 64 KiB of a message through.
NARROW_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2**16)]


@asynccontextmanager
async def serving(**handlers):
    """Gives a function that opens a connection to a server with these methods and /test/Peer."""

    async def peer(request, context):
        return context.peer().encode()

    def connect():
        options = [*NARROW_WINDOW, ("grpc.use_local_subchannel_pool", 1)]
        return grpc.aio.insecure_channel(f"127.0.0.1:{port}", options)

    handlers["Peer"] = grpc.unary_unary_rpc_method_handler(peer)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield connect
    finally:
        await server.stop(None)


async def peer_of(channel):
    """Returns the server's name for the channel. The round trip lets earlier calls arrive."""
    return (await channel.unary_unary("/test/Peer")(b"")).decode()


@pytest.mark.parametrize(
    ("declare", "starts_early"),
    [(grpc.unary_unary_rpc_method_handler, False), (reading_handler, True)],
)
def test_only_a_reading_handler_starts_before_its_request_arrives(declare, starts_early):
    async def main():
        started = asyncio.Event()

        async def echo(request, context):
            started.set()
            return request if isinstance(request, bytes) else await context.read()

        async with serving(Call=declare(echo)) as connect, connect() as channel:
            call = channel.stream_unary("/test/Call")()
            await call.wait_for_connection()
            await peer_of(channel)
            if starts_early:
                await started.wait()
            assert started.is_set() == starts_early
            await call.write(b"late")
            assert await call == b"late"
            assert await channel.unary_unary("/test/Call")(b"unary") == b"unary"

    uvloop.run(main())


@asynccontextmanager
async def stalled_reply():
    """Gives a call whose handler has returned a reply that the caller has not read yet.

    Also gives the event that the handler's `after_reply` callback sets.
    """
    returned, ended = asyncio.Event(), asyncio.Event()

    async def answer(requests, context):
        await context.read()
        after_reply(lambda _: ended.set())
        returned.set()
        return bytes(2 * MIB)

    async with serving(Call=reading_handler(answer)) as connect, connect() as channel:
        call = channel.unary_stream("/test/Call")(b"")
        await returned.wait()
        await peer_of(channel)
        yield call, ended


@pytest.mark.parametrize("caller", ["reads", "leaves"])
def test_the_handlers_task_lasts_until_its_reply_has_left(caller):
    async def main():
        async with stalled_reply() as (call, ended):
            assert not ended.is_set()
            if caller == "reads":
                assert len(await call.read()) == 2 * MIB
            else:
                call.cancel()
            await ended.wait()

    uvloop.run(main())


def test_grpc_logs_a_traceback_for_a_reply_whose_caller_has_left(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("grpc._cython.cygrpc"), "filters", [])

    def logged():
        return {type(record.exc_info[1]).__name__ for record in caplog.records if record.exc_info}

    async def lose_a_reply():
        async with stalled_reply() as (call, ended):
            call.cancel()
            await ended.wait()

    async def fail(request, context):
        raise OSError

    async def main():
        for _ in range(100):  # gRPC logs nothing if it hears of the cancellation first.
            if not logged():
                await lose_a_reply()
        assert logged() == {"ExecuteBatchError"}
        caplog.clear()
        hide_lost_replies()
        for _ in range(3):
            await lose_a_reply()
        handler = grpc.unary_unary_rpc_method_handler(fail)
        async with serving(Call=handler) as connect, connect() as channel:
            with pytest.raises(grpc.RpcError):
                await channel.unary_unary("/test/Call")(b"")
        assert logged() == {"OSError"}

    uvloop.run(main())


def test_a_connection_outlives_an_abort_but_not_a_hang_up():
    async def refuse(request, context):
        await context.abort(grpc.StatusCode.UNAVAILABLE, "go away")

    async def main():
        handler = grpc.unary_unary_rpc_method_handler(refuse)
        async with serving(Call=handler) as connect, connect() as channel, connect() as bystander:
            peer, other_peer = await peer_of(channel), await peer_of(bystander)
            with pytest.raises(grpc.RpcError, match="go away"):
                await channel.unary_unary("/test/Call")(b"")
            assert await peer_of(channel) == peer
            hang_up([peer])
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            assert await peer_of(bystander) == other_peer

    uvloop.run(main())


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("fields", ctypes.c_size_t * 10),)


def allocated_bytes():
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    fields = mallinfo2().fields
    return fields[4] + fields[7]  # These are the bytes in use in mappings and in heaps.


async def awaited(operation):
    return await operation


@pytest.mark.parametrize(("protect", "leaks"), [(awaited, True), (uninterrupted, False)])
def test_grpc_leaks_the_message_of_a_cancelled_read(protect, leaks):
    async def cancel_a_read(requests, context):
        read = asyncio.create_task(awaited(protect(context.read())))
        await asyncio.sleep(0)
        read.cancel()
        await context.send_initial_metadata(())
        await asyncio.wait([read])
        assert read.cancelled()
        await written.get()
        return b""

    async def one_call(channel):
        call = channel.stream_unary("/test/Call")()
        await call.initial_metadata()
        await call.write(bytes(2 * MIB))
        await peer_of(channel)
        written.put_nowait(None)
        await call

    written = asyncio.Queue()
    assert uvloop.run(leaks_memory(cancel_a_read, one_call)) == leaks


@pytest.mark.parametrize(("protect", "leaks"), [(awaited, True), (uninterrupted, False)])
def test_grpc_leaks_the_status_of_a_failed_abort(protect, leaks):
    async def abort_too_late(requests, context):
        try:
            await context.send_initial_metadata(())
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            with suppress(grpc.aio.BaseError):
                await protect(context.abort(grpc.StatusCode.INTERNAL, "x" * 2 * MIB))
            raise
        finally:
            ended.put_nowait(None)

    async def one_call(channel):
        call = channel.stream_unary("/test/Call")()
        await call.initial_metadata()
        await peer_of(channel)
        call.cancel()
        await ended.get()

    ended = asyncio.Queue()
    assert uvloop.run(leaks_memory(abort_too_late, one_call)) == leaks


async def leaks_memory(handler, one_call, calls=16):
    """Whether over half of the 2 MiB that each call allocates outlives the server."""
    before = allocated_bytes()
    async with serving(Call=reading_handler(handler)) as connect, connect() as channel:
        for _ in range(calls):
            await one_call(channel)
    return allocated_bytes() - before > calls * MIB


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("cancel", ["never", "while waiting", "once it is done"])
def test_the_operation_ends_before_a_cancellation_takes_effect(run, fails, cancel):
    ended = []

    async def operation(future):
        await future  # It returns even if the future fails.
        ended.append(True)
        return future.result()

    async def caller(future):
        return await uninterrupted(operation(future))

    async def main():
        future = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(caller(future))
        await asyncio.sleep(0)
        if cancel == "while waiting":
            task.cancel()
            await asyncio.sleep(0)
            assert not task.done()
        future.set_exception(OSError()) if fails else future.set_result("message")
        if cancel == "once it is done":
            task.cancel()
        return (await asyncio.gather(task, return_exceptions=True))[0]

    outcome = run(main())
    assert ended
    if cancel != "never":
        assert isinstance(outcome, asyncio.CancelledError)
    else:
        assert isinstance(outcome, OSError) if fails else outcome == "message"
