"""Everything in the client that depends on grpcio's internals or on the wording of its errors.

tests/client/test_grpc_internals.py shows each of these behaviours on bare grpcio.
"""

import asyncio
import enum
from collections.abc import Coroutine
from typing import Any

import grpc

from lodserve_proto.errors import UnavailableError

_STATUS_POLLS = 200
_SECONDS_BETWEEN_POLLS = 0.005


def code_of(error: grpc.RpcError) -> str:
    """The name of the error's status code, or UNAVAILABLE if gRPC only made that code up."""
    code, details = error.code().name, error.details() or ""
    if _is_write_failure(error):
        return UnavailableError.code
    # A proxy whose server dies ends the reply with no status, and gRPC makes one up.
    if code in ("UNKNOWN", "INTERNAL") and details.startswith(("Stream removed", "Received RST")):
        return UnavailableError.code
    return code


def was_turned_away(error: grpc.RpcError) -> bool:
    """Whether the server's gRPC cancelled the call before any handler saw it.

    gRPC does that when its backlog is full or the server stops, and gives no other details.
    """
    return error.code().name == error.details() == "CANCELLED"


def could_not_connect(error: grpc.RpcError) -> bool:
    """Whether no address of the call's channel took a connection."""
    return "failed to connect to all addresses" in (error.details() or "")


def is_not_serving(details: str) -> bool:
    """Whether a call failed because the server reports NOT_SERVING.

    gRPC sends such a server no call, not even a health check, so only `details` tell the cause.
    """
    return "backend unhealthy" in details


class HandshakeFailure(enum.Enum):
    """The likely reason why a server accepted a TCP connection but no call."""

    CLIENT_LACKS_TLS = enum.auto()
    SERVER_LACKS_TLS = enum.auto()
    WRONG_SERVER_NAME = enum.auto()
    SERVER_NOT_TRUSTED = enum.auto()
    CLIENT_NOT_TRUSTED = enum.auto()


def handshake_failure(details: str, *, uses_tls: bool) -> HandshakeFailure | None:
    """Reads the details of an UNAVAILABLE status. Returns None if no handshake failed."""

    def mentions(*phrases: str) -> bool:
        return any(phrase in details.lower() for phrase in phrases)

    if not mentions("last error"):  # gRPC says this only of a connection that never worked.
        return None
    was_cut_off = mentions("socket closed", "reset by peer", "broken pipe", "end of tcp", "alert")
    if not uses_tls:
        return HandshakeFailure.CLIENT_LACKS_TLS if was_cut_off else None
    if mentions("hostname verification", "peer name"):
        return HandshakeFailure.WRONG_SERVER_NAME
    if mentions("certificate_verify_failed"):
        return HandshakeFailure.SERVER_NOT_TRUSTED
    if mentions("handshake") and not mentions("alert"):
        return HandshakeFailure.SERVER_LACKS_TLS
    # TLS 1.3 refuses a client after its part of the handshake is over, and gRPC loses the reason.
    return HandshakeFailure.CLIENT_NOT_TRUSTED if was_cut_off or mentions("tsi_") else None


class StatusRecorder:
    """Keeps the server's status of a grpc.aio stream that ends during a write.

    grpc.aio then sets two statuses on the call, in either order: the server's, and an INTERNAL one
    for the failed write. See https://github.com/grpc/grpc/issues/36066.
    """

    def __init__(self, call: Any) -> None:
        self._call = call
        self._server_error: grpc.RpcError | None = None
        call.add_done_callback(self._record)

    async def real_error(self, error: grpc.RpcError) -> grpc.RpcError:
        """Returns the server's error if `error` only reports the failed write, or else `error`."""
        if not _is_write_failure(error):
            return error
        for _ in range(_STATUS_POLLS):  # gRPC runs no callback for the second status.
            self._record(self._call)
            if self._server_error:
                return self._server_error
            await asyncio.sleep(_SECONDS_BETWEEN_POLLS)
        return error

    def _record(self, call: Any) -> None:
        # This method awaits nothing, because the second status could replace the first meanwhile.
        code, details = _result_now(call.code()), _result_now(call.details())
        trailers = _result_now(call.trailing_metadata())
        error = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details)
        if code is not grpc.StatusCode.OK and not _is_write_failure(error):
            self._server_error = error


def _is_write_failure(error: grpc.RpcError) -> bool:
    """Whether this is the status that grpc.aio sets when a write fails."""
    return error.code().name == "INTERNAL" and error.details() == "Internal error from Core"


def _result_now(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine that has nothing to wait for, without the event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a call that is done answers without waiting")
