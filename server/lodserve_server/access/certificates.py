"""The server's certificate, and the authorities whose clients it accepts."""

import ssl
from pathlib import Path
from typing import NamedTuple

import grpc

from lodserve_proto.credentials import load_key, read_certificates
from lodserve_server.access.rotation import Rotating


class _TlsConfigs(NamedTuple):
    """The same certificate and key, in the form that each of the servers needs."""

    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext
    for_metrics: ssl.SSLContext


class Certificates(Rotating[_TlsConfigs]):
    """The server's TLS configuration, reloaded when its files change."""

    def __init__(self, certificate: Path, key: Path, client_ca: Path | None) -> None:
        self._is_mutual = client_ca is not None
        files = [certificate, key, *([client_ca] if client_ca else [])]
        super().__init__("certificates", files, lambda: _load(certificate, key, client_ca))

    def for_http(self) -> ssl.SSLContext:
        return self.value.for_http

    def for_metrics(self) -> ssl.SSLContext:
        return self.value.for_metrics

    def for_grpc(self) -> grpc.ServerCredentials:
        given = self.value.for_grpc

        def before_handshake() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            before, given = given, self.value.for_grpc
            return None if given is before else given

        return grpc.dynamic_ssl_server_credentials(
            given,
            before_handshake,  # type: ignore[arg-type]  # On None, gRPC keeps the last one.
            require_client_authentication=self._is_mutual,
        )


def _load(certificate: Path, key: Path, client_ca: Path | None) -> _TlsConfigs:
    http, metrics = (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for _ in range(2))
    chain = read_certificates("--tls-cert", certificate)
    private_key = load_key(metrics, "--tls-key", key, certificate)
    load_key(http, "--tls-key", key, certificate)
    roots = read_certificates("--tls-client-ca", client_ca) if client_ca else None
    if roots:
        http.verify_mode = ssl.CERT_REQUIRED
        http.load_verify_locations(cadata=roots.decode("ascii", "ignore"))
    return _TlsConfigs(
        grpc.ssl_server_certificate_configuration([(private_key, chain)], roots), http, metrics
    )
