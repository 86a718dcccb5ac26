"""The behaviours of bare grpcio that lodserve._grpc_internals depends on.

If one of these tests fails after an upgrade, mend or remove the workaround that it covers.
"""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from lodserve import _channel
from lodserve._credentials import channel_credentials
from lodserve._grpc_internals import (
    HandshakeFailure,
    StatusRecorder,
    code_of,
    handshake_failure,
    is_not_serving,
    was_turned_away,
)
from support.certificates import Authority

METHOD = "/test/Call"
Code = grpc.StatusCode


@contextmanager
def serving(handler=None, credentials=None, status="SERVING"):
    """Gives the address of a threaded server that has one method and a health service."""
    checks = health.HealthServicer()
    checks.set("", status)
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads)
        methods = {"Call": handler} if handler else {}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        if credentials:
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


def error_of(channel):
    with channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(METHOD)(b"")
    return raised.value


def test_a_failed_write_hides_the_status_of_an_asyncio_stream():
    def refuse(requests, context):
        context.abort(Code.NOT_FOUND, "the real status")

    async def write_until_the_end(call):
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                await call.write(b"frame")

    async def hides_the_status(channel):
        call = channel.stream_stream(METHOD)()
        recorder = StatusRecorder(call)
        await write_until_the_end(call)
        with pytest.raises(grpc.RpcError) as raised:
            await call.read()
        real = await recorder.real_error(raised.value)
        assert (real.code(), real.details()) == (Code.NOT_FOUND, "the real status")
        if raised.value.code() is Code.NOT_FOUND:
            return False
        assert (raised.value.code(), code_of(raised.value)) == (Code.INTERNAL, "UNAVAILABLE")
        return True

    async def main(address):
        async with grpc.aio.insecure_channel(address) as channel:
            for _ in range(1000):  # The fault is a race, which most calls lose.
                if await hides_the_status(channel):
                    return
        pytest.fail("grpcio now keeps the status, so StatusRecorder is not needed")

    with serving(grpc.stream_stream_rpc_method_handler(refuse)) as address:
        asyncio.run(main(address))


def test_a_full_backlog_cancels_a_call_without_a_reason():
    limits = [(f"grpc.server.max_pending_requests{end}", 1) for end in ("", "_hard_limit")]

    def overflow(address):
        ended = threading.Event()
        with grpc.insecure_channel(address) as channel:
            calls = [channel.unary_unary(METHOD).future(b"") for _ in range(20)]
            for call in calls:
                call.add_done_callback(lambda _: ended.set())
            assert ended.wait(60)
            return next(call.exception() for call in calls if call.done())

    async def main():
        server = grpc.aio.server(options=limits)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            return overflow(f"127.0.0.1:{port}")  # This blocks the loop, so the calls pile up.
        finally:
            await server.stop(None)

    error = asyncio.run(main())
    assert (error.code(), error.trailing_metadata()) == (Code.CANCELLED, ())
    assert was_turned_away(error)


def test_a_handler_that_gives_a_reason_has_not_turned_the_call_away():
    def cancel(request, context):
        context.abort(Code.CANCELLED, "a reason")

    with serving(grpc.unary_unary_rpc_method_handler(cancel)) as address:
        assert not was_turned_away(error_of(grpc.insecure_channel(address)))


DATA, HEADERS, RST_STREAM, SETTINGS = 0, 1, 3, 4
END_STREAM = ACK = 1
END_HEADERS = 4


def http2_frame(kind, flags=0, payload=b"", stream=1):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(http2_frame(DATA, END_STREAM), id="no trailers"),
        pytest.param(http2_frame(RST_STREAM, payload=(0).to_bytes(4)), id="reset with no error"),
        pytest.param(http2_frame(RST_STREAM, payload=(2).to_bytes(4)), id="reset with an error"),
    ],
)
def test_a_reply_that_a_proxy_cuts_short_gets_a_made_up_status(ending):
    # In HPACK, this is ":status: 200" and "content-type: application/grpc".
    headers = http2_frame(HEADERS, END_HEADERS, b"\x88\x0f\x10\x10application/grpc")

    def proxy(listener):
        with listener.accept()[0] as connection, connection.makefile("rb") as incoming:
            connection.sendall(http2_frame(SETTINGS, stream=0))
            incoming.read(24)  # The client's preface has this length.
            with suppress(ConnectionError):
                while header := incoming.read(9):
                    incoming.read(int.from_bytes(header[:3]))
                    if header[3:5] == bytes([SETTINGS, 0]):
                        connection.sendall(http2_frame(SETTINGS, ACK, stream=0))
                    elif header[3:5] == bytes([DATA, END_STREAM]):
                        connection.sendall(headers + ending)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=proxy, args=[listener], daemon=True)
        thread.start()
        error = error_of(grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}"))
        thread.join()
    assert error.code() in (Code.UNKNOWN, Code.INTERNAL)
    assert code_of(error) == "UNAVAILABLE"


def test_a_server_that_is_not_serving_cannot_be_asked_for_its_health():
    with (
        serving(status="NOT_SERVING") as address,
        grpc.insecure_channel(address, _channel.OPTIONS) as channel,
        pytest.raises(grpc.RpcError) as raised,
    ):
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert raised.value.code() is Code.UNAVAILABLE
    assert is_not_serving(raised.value.details())


def test_a_closed_port_is_neither_a_failed_handshake_nor_a_health_report():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        error = error_of(grpc.insecure_channel(f"127.0.0.1:{unheard.getsockname()[1]}"))
    assert error.code() is Code.UNAVAILABLE
    assert not is_not_serving(error.details())
    assert handshake_failure(error.details(), uses_tls=False) is None
    assert handshake_failure(error.details(), uses_tls=True) is None


@pytest.mark.parametrize("failure", HandshakeFailure)
def test_only_the_details_tell_failed_handshakes_apart(failure, tmp_path):
    ours, foreign = Authority(tmp_path / "ours"), Authority(tmp_path / "foreign")
    name = "elsewhere" if failure is HandshakeFailure.WRONG_SERVER_NAME else "127.0.0.1"
    issuer = foreign if failure is HandshakeFailure.SERVER_NOT_TRUSTED else ours
    cert, key = issuer.issue("server", [name])
    credentials = grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())], ours.file.read_bytes(), require_client_auth=True
    )
    tls = (foreign if failure is HandshakeFailure.CLIENT_NOT_TRUSTED else ours).client(trusts=ours)
    uses_tls = failure is not HandshakeFailure.CLIENT_LACKS_TLS
    if failure is HandshakeFailure.SERVER_LACKS_TLS:
        credentials = None
    with serving(credentials=credentials) as address:
        if uses_tls:
            error = error_of(grpc.secure_channel(address, channel_credentials(tls)))
        else:
            error = error_of(grpc.insecure_channel(address))
    assert error.code() is Code.UNAVAILABLE
    assert handshake_failure(error.details(), uses_tls=uses_tls) is failure, error.details()
