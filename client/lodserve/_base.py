"""What Client and AsyncClient share: the channel, its methods, and the translation of errors."""

import enum
import math
import time
from collections.abc import Sequence
from numbers import Real
from types import ModuleType
from typing import Any, ClassVar

import grpc
from grpc_health.v1 import health_pb2

from lodserve import _channel
from lodserve._shared import SharedArrays
from lodserve_proto import errors, oip
from lodserve_proto.codec import SERVICE
from lodserve_proto.oip import oip_pb2
from lodserve_proto.v1 import inference_pb2
from lodserve_proto.wording import shown

HEALTH_REQUEST = health_pb2.HealthCheckRequest()
SERVING = health_pb2.HealthCheckResponse.SERVING

_LONGEST_TIMEOUT = 1e8  # Much more overflows gRPC's clock, and the call expires at once.

ERRORS = {(kind.code, kind.reason): kind for kind in errors.LodserveError.__subclasses__()}
# gRPC itself refuses an oversized message, and gives no reason.
ERRORS[errors.TooLargeError.code, ""] = errors.TooLargeError


class Default(enum.Enum):
    """Stands for the client's own timeout, since None means no timeout."""

    TIMEOUT = "the client's"


class BaseClient:
    _grpc: ClassVar[ModuleType]

    def __init__(self, address: str | Sequence[str], *, timeout: float | None = 30.0) -> None:
        addresses = _channel.as_addresses(address)
        self._address = ", ".join(addresses)
        self._timeout = _as_timeout(timeout)
        self._closed = False
        self._channel = self._grpc.insecure_channel(
            _channel.grpc_target(addresses), _channel.OPTIONS
        )
        self._run = self._channel.unary_unary(f"/{SERVICE}/Run")
        self._run_stream = self._channel.stream_stream(f"/{SERVICE}/RunStream")
        self._list_targets = self._method(
            f"{SERVICE}/ListTargets", inference_pb2.ListTargetsResponse
        )
        self._describe = self._method(f"{SERVICE}/Describe", inference_pb2.DescribeResponse)
        self._status = self._method(f"{SERVICE}/Status", inference_pb2.StatusResponse)
        self._health = self._method("grpc.health.v1.Health/Check", health_pb2.HealthCheckResponse)
        self._register = self._method(
            f"{oip.SERVICE}/SystemSharedMemoryRegister", oip_pb2.SystemSharedMemoryRegisterResponse
        )
        self._unregister = self._method(
            f"{oip.SERVICE}/SystemSharedMemoryUnregister",
            oip_pb2.SystemSharedMemoryUnregisterResponse,
        )
        self._shared = SharedArrays(addresses)

    def _method(self, path: str, response: Any) -> Any:
        return self._channel.unary_unary(
            f"/{path}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=response.FromString,
        )

    def _call_options(self, timeout: float | Default | None) -> dict[str, Any]:
        if self._closed:
            raise errors.CancelledError("the client is closed")
        return {"timeout": self._timeout if timeout is Default.TIMEOUT else _as_timeout(timeout)}

    def _resend_options(
        self, error: grpc.RpcError, options: dict[str, Any], started: float
    ) -> dict[str, Any]:
        """The options for one more try; raises `error` if it deserves none.

        gRPC gives up its retries at a reply's first byte, and a server may die before the last.
        """
        if self._closed or _code(error) not in _channel.RETRIED_CODES:
            raise error
        if options["timeout"] is None:
            return options
        return {**options, "timeout": options["timeout"] - (time.monotonic() - started)}

    def _translate(self, error: grpc.RpcError) -> errors.LodserveError:
        trailers: Any = error.trailing_metadata() or ()
        reason = next((value for key, value in trailers if key == errors.REASON_KEY), "")
        code, details = _code(error), error.details() or ""
        kind = ERRORS.get((code, reason)) or ERRORS.get((code, ""))
        if kind is None:
            return errors.InternalError(f"{self._address} answered {code}: {details}")
        if kind is errors.UnavailableError:
            return kind(f"no server is available at {self._address}: {details}")
        if kind is errors.TooLargeError and not reason:
            return kind(f"{details}; the server's --max-message-size sets the limit")
        return kind(details)


def _code(error: grpc.RpcError) -> str:
    code, details = error.code().name, error.details() or ""
    # grpc.aio puts this in place of the real status when a stream ends during a write.
    if code == "INTERNAL" and details == "Internal error from Core":
        return errors.UnavailableError.code
    # A proxy whose server dies ends the reply with no status, and gRPC makes one up.
    if code in ("UNKNOWN", "INTERNAL") and details.startswith(("Stream removed", "Received RST")):
        return errors.UnavailableError.code
    return code


def is_not_serving(error: errors.UnavailableError) -> bool:
    """gRPC sends no call, not even a health check, to a server that reports NOT_SERVING."""
    return "backend unhealthy" in str(error)


def _as_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise errors.InvalidArgumentError(
            f"timeout = {shown(timeout)}, but must be a number of seconds, or None for no limit"
        )
    # gRPC adds it to the time of day, which a float32 cannot hold to the minute.
    return min(float(timeout), _LONGEST_TIMEOUT)
