"""What Client and AsyncClient share: the channel, its methods, and the translation of errors."""

import enum
import math
import os
from collections.abc import Sequence
from numbers import Integral, Real
from types import ModuleType
from typing import Any, ClassVar

import grpc
from grpc_health.v1 import health_pb2

from lodserve import _channel
from lodserve._credentials import TLS, Token, as_tls, channel_credentials, handshake_advice
from lodserve._grpc_internals import code_of, was_turned_away
from lodserve._retries import Retries, trailer
from lodserve._shared import SharedArrays
from lodserve_proto import errors, oip
from lodserve_proto.codec import SERVICE
from lodserve_proto.constants import LONGEST_TIMEOUT_SECONDS
from lodserve_proto.oip import oip_pb2
from lodserve_proto.v1 import inference_pb2
from lodserve_proto.wording import shown

HEALTH_REQUEST = health_pb2.HealthCheckRequest()
SERVING = health_pb2.HealthCheckResponse.SERVING

ERRORS = {(kind.code, kind.reason): kind for kind in errors.LodserveError.__subclasses__()}
# gRPC itself refuses an oversized message, and gives no reason.
ERRORS[errors.TooLargeError.code, ""] = errors.TooLargeError


class Default(enum.Enum):
    """Stands for the client's own timeout, since None means no timeout."""

    TIMEOUT = "the client's"


class BaseClient:
    """Checks a client's arguments and opens its channel. A subclass sets `_grpc` and calls."""

    _grpc: ClassVar[ModuleType]

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        timeout: float | None = 30.0,
        retries: int = 3,
        tls: TLS | bool | None = None,
        token: str | os.PathLike[str] | None = None,
    ) -> None:
        addresses = _channel.as_addresses(address)
        self._address = ", ".join(addresses)
        self._timeout = _as_timeout(timeout)
        self._closed = False
        self._retries = _as_retries(retries)
        self._tls = as_tls(tls)
        self._token = None if token is None else Token(token)
        self._channel = self._connect(addresses)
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

    def _connect(self, addresses: Sequence[str]) -> Any:
        target = _channel.grpc_target(addresses)
        options = [*_channel.OPTIONS, *_channel.user_agent_options(target)]
        if self._tls is None:
            return self._grpc.insecure_channel(target, options)
        options += _channel.name_options(addresses, self._tls.server_name)
        return self._grpc.secure_channel(target, channel_credentials(self._tls), options)

    def _method(self, path: str, response: Any) -> Any:
        return self._channel.unary_unary(
            f"/{path}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=response.FromString,
        )

    def _call_options(self, timeout: float | Default | None) -> dict[str, Any]:
        if self._closed:
            raise errors.CancelledError("the client is closed")
        return {
            "timeout": self._timeout if timeout is Default.TIMEOUT else _as_timeout(timeout),
            "metadata": self._token and self._token.metadata(),
        }

    def _retry_pause(self, retries: Retries, error: grpc.RpcError) -> float:
        if self._closed:
            raise error
        return retries.pause_after(error)

    def _translate(self, error: grpc.RpcError) -> errors.LodserveError:
        if was_turned_away(error):
            return errors.OverloadedError("the server turned the call away: it is busy or stopping")
        reason = trailer(error, errors.REASON_KEY)
        code, details = code_of(error), error.details() or ""
        kind = ERRORS.get((code, reason)) or ERRORS.get((code, ""))
        if kind is None:
            return errors.InternalError(f"{self._address} answered {code}: {details}")
        if kind is errors.UnavailableError and not reason:
            if advice := handshake_advice(self._tls, details):
                return kind(f"the handshake with {self._address} failed: {advice} ({details})")
            return kind(f"no server is available at {self._address}: {details}")
        if kind is errors.TooLargeError and not reason:
            return kind(f"{details}; the server's --max-message-size sets the limit")
        return kind(details)


def _as_retries(retries: object) -> int:
    if not isinstance(retries, Integral) or int(retries) < 0:
        raise errors.InvalidArgumentError(
            f"retries = {shown(retries)}, but must be a whole number, 0 or more"
        )
    return int(retries)


def _as_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise errors.InvalidArgumentError(
            f"timeout = {shown(timeout)}, but must be a number of seconds, or None for no limit"
        )
    # gRPC adds the timeout to the time of day, and a NumPy float32 would round that sum by minutes.
    return min(float(timeout), LONGEST_TIMEOUT_SECONDS)
