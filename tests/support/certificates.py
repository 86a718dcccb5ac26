"""Real certificates, as files."""

from datetime import UTC, datetime

import trustme

from lodserve import TLS

EXPIRED = {
    "not_before": datetime(2020, 1, 1, tzinfo=UTC),
    "not_after": datetime(2021, 1, 1, tzinfo=UTC),
}


class Authority:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder, self._ca = folder, trustme.CA()
        self.file = folder / "ca.crt"
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, stem, names=("localhost", "127.0.0.1"), **options):
        """Returns the files of a certificate and of its key."""
        leaf = self._ca.issue_cert(*names, **options)
        cert, key = self._folder / f"{stem}.crt", self._folder / f"{stem}.key"
        leaf.cert_chain_pems[0].write_to_path(cert)
        leaf.private_key_pem.write_to_path(key)
        return cert, key

    def server_flags(self, stem="tls", **options):
        cert, key = self.issue(stem, **options)
        return ["--tls-cert", cert, "--tls-key", key]

    def client(self, stem="client", *, trusts=None, **options):
        cert, key = self.issue(stem, **options)
        return TLS(ca=(trusts or self).file, cert=cert, key=key)
