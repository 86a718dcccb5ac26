"""How a client proves who it is, and checks whom it calls."""

import os
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import grpc

from lodserve._grpc_internals import HandshakeFailure, handshake_failure
from lodserve_proto import credentials
from lodserve_proto.errors import InvalidArgumentError

File: TypeAlias = str | os.PathLike[str]
Metadata: TypeAlias = tuple[tuple[str, str], ...]

_SECONDS_BETWEEN_READS = 1.0


@dataclass(frozen=True, kw_only=True)
class TLS:
    """The PEM files of an encrypted connection, which are read when a client is made.

        Client("box1:8001", tls=TLS(ca="ca.pem", cert="camera.pem", key="camera.key"))

    `ca` vouches for the server; without it, the public authorities do. `cert` and `key` are for
    mutual TLS. `server_name` is the name in the server's certificate, if not the address's host.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        for name in ("ca", "cert", "key"):
            file = getattr(self, name)
            if not isinstance(file, str | os.PathLike | None) or "-----BEGIN" in str(file):
                raise InvalidArgumentError(f"TLS: {name} must be a file's path, not its content")
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS: a client's cert and key must be given together")
        if not isinstance(self.server_name, str | None):
            raise InvalidArgumentError("TLS: server_name must be a string")


def as_tls(given: object) -> TLS | None:
    if isinstance(given, TLS):
        return given
    if not isinstance(given, bool | None):
        raise InvalidArgumentError(
            f"tls is of type {type(given).__name__}, but must be a bool or such as TLS(ca='ca.pem')"
        )
    return TLS() if given else None


def channel_credentials(tls: TLS) -> grpc.ChannelCredentials:
    roots = chain = key = None
    if tls.ca is not None:
        roots = credentials.read_certificates("the CA file", Path(tls.ca))
    if tls.cert is not None and tls.key is not None:
        chain = credentials.read_certificates("the client certificate", Path(tls.cert))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        key = credentials.load_key(context, "the client key", Path(tls.key), Path(tls.cert))
    return grpc.ssl_channel_credentials(roots, key, chain)


def handshake_advice(tls: TLS | None, details: str) -> str:
    """What the user should check if gRPC's `details` show a failed handshake, or else ""."""
    match handshake_failure(details, uses_tls=tls is not None):
        case HandshakeFailure.CLIENT_LACKS_TLS:
            return "if the server uses TLS, connect with TLS too"
        case HandshakeFailure.SERVER_LACKS_TLS:
            return "check that this port of the server uses TLS"
        case HandshakeFailure.WRONG_SERVER_NAME:
            return "call a name that is in the server's certificate, or give one as the server name"
        case HandshakeFailure.SERVER_NOT_TRUSTED:
            return (
                "check that the CA file signed the server's certificate, "
                "and that it is valid by this box's clock"
            )
        case HandshakeFailure.CLIENT_NOT_TRUSTED if tls and tls.cert is not None:
            return (
                "check that the server's --tls-client-ca signed the client certificate, "
                "and that it is valid by the server's clock"
            )
        case HandshakeFailure.CLIENT_NOT_TRUSTED:
            return "if the server uses mutual TLS, give a client certificate and its key"
        case None:
            return ""


class Token:
    """A bearer token: either a string, or the first token in a file that may change."""

    def __init__(self, given: object) -> None:
        self._file = Path(given) if isinstance(given, os.PathLike) else None
        if self._file:
            self._read(self._file)
        elif isinstance(given, str) and credentials.is_token(given.strip()):
            self._use(given.strip())
        else:
            raise InvalidArgumentError(f"token {credentials.TOKEN_RULE}, or the Path of a file")

    def metadata(self) -> Metadata:
        if self._file and time.monotonic() > self._next_read:
            with suppress(InvalidArgumentError):  # The file may be half written.
                self._read(self._file)
        return self._metadata

    def _read(self, file: Path) -> None:
        self._next_read = time.monotonic() + _SECONDS_BETWEEN_READS
        self._use(credentials.read_tokens("the token file", file)[0])

    def _use(self, token: str) -> None:
        self._metadata: Metadata = ((credentials.TOKEN_KEY, f"Bearer {token}"),)
