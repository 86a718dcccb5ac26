"""What Client and AsyncClient share: the channel, its methods, and the translation of errors."""

import enum
import math
import os
import secrets
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from types import ModuleType
from typing import Any, ClassVar
from urllib.parse import quote

import grpc
from grpc_health.v1 import health_pb2

from lodserve import _channel
from lodserve._affinity import Affinity, Route
from lodserve._credentials import TLS, Token, as_tls, channel_credentials, handshake_advice
from lodserve._grpc_internals import code_of, was_turned_away
from lodserve._headers import Headers
from lodserve._retries import Retries, trailer
from lodserve._shared import SharedArrays
from lodserve_proto import errors, oip
from lodserve_proto.codec import SERVICE
from lodserve_proto.constants import LONGEST_TIMEOUT_SECONDS
from lodserve_proto.oip import oip_pb2
from lodserve_proto.sessions import CALL_ID_KEY, SESSION_KEY, checked_session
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
        target, name = _channel.grpc_target(addresses), self._tls.server_name if self._tls else None
        options = _channel.name_options(addresses, name) if self._tls else []
        self._channel = _connect(self._grpc, self._tls, [*_channel.OPTIONS, *options], target)
        route = Route.over(self._channel)
        self._run, self._run_stream = route.run, route.run_stream
        # A session's channel lists a name's addresses, but must still ask for that name.
        options = options or _channel.name_options(addresses, _channel.dns_name(target))
        connect = partial(_connect, self._grpc, self._tls, [*_channel.SESSION_OPTIONS, *options])
        self._affinity = Affinity(addresses, route, connect)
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

    def _call_options(
        self, timeout: float | Default | None, headers: Headers = ()
    ) -> dict[str, Any]:
        if self._closed:
            raise errors.CancelledError("the client is closed")
        return {
            "timeout": self._timeout if timeout is Default.TIMEOUT else _as_timeout(timeout),
            "metadata": (*self._token.metadata(), *headers) if self._token else headers or None,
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


def session_headers(session: str) -> Headers:
    """Call it once for all the tries of a call, since it makes up their common id."""
    name = quote(checked_session(session), safe="")
    return (SESSION_KEY, name), (CALL_ID_KEY, secrets.token_hex(16))


def _connect(library: Any, tls: TLS | None, options: Sequence[object], target: str) -> Any:
    options = [*options, *_channel.user_agent_options(target)]
    if tls is None:
        return library.insecure_channel(target, options)
    return library.secure_channel(target, channel_credentials(tls), options)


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
