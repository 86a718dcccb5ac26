"""Certificates, keys and tokens, as both ends read them. No message here quotes a secret."""

import codecs
import os
import re
import ssl
import stat
from pathlib import Path
from typing import NoReturn

from lodserve_proto.errors import InvalidArgumentError

TOKEN_KEY = "authorization"
TOKEN_RULE = "must be 1 to 4096 printable ASCII characters, with no space"

_TOKEN = re.compile(r"[!-~]{1,4096}")
_LARGEST_FILE = 1 << 20


def is_token(text: object) -> bool:
    return isinstance(text, str) and _TOKEN.fullmatch(text) is not None


def read_file(what: str, path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe could block for good.
            raise OSError("it is not a regular file")
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise OSError("it is larger than 1 MiB")
    except (OSError, ValueError) as error:
        # The message omits a doubtful path, which may be the secret itself, given by mistake.
        name = f" {path}" if _is_surely_a_path(path) else ""
        reason = getattr(error, "strerror", None) or error
        raise InvalidArgumentError(f"cannot read {what}{name}: {reason}") from None
    return content


def _is_surely_a_path(path: Path) -> bool:
    has_suffix = re.fullmatch(r"\.\w{1,6}", path.suffix) is not None
    has_folder = len(path.parts) > 1 and os.path.lexists(path.parent)
    return str(path).isprintable() and (has_suffix or has_folder or os.path.lexists(path))


def read_tokens(what: str, path: Path) -> list[str]:
    """Reads one token from each line that is neither blank nor a # comment."""
    tokens = []
    lines = read_file(what, path).removeprefix(codecs.BOM_UTF8).splitlines()
    for number, line in enumerate(lines, 1):
        token = line.strip().decode("latin-1")
        if not token or token.startswith("#"):
            continue
        if not is_token(token):
            raise InvalidArgumentError(f"{what} {path}, line {number}: a token {TOKEN_RULE}")
        tokens.append(token)
    if not tokens:
        raise InvalidArgumentError(f"{what} {path} holds no token, but must have one on each line")
    return tokens


def read_certificates(what: str, path: Path) -> bytes:
    content = read_file(what, path)
    try:
        # OpenSSL skips any text around the certificates, but Python refuses text that is not ASCII.
        text = content.decode("ascii", "ignore")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise InvalidArgumentError(
            f"{what} {path} must hold whole certificates in PEM form (BEGIN CERTIFICATE)"
        ) from None
    return content


def load_key(context: ssl.SSLContext, what: str, key: Path, certificate: Path) -> bytes:
    """Returns the key after OpenSSL has checked it, since gRPC does not say why a key is bad."""

    def refuse_passphrase() -> NoReturn:
        raise InvalidArgumentError(
            f"{what} {key} is encrypted, but must have no passphrase; `openssl pkey` removes one"
        )

    content = read_file(what, key)
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except OSError as error:
        reason = getattr(error, "reason", None) or ""
        if "MISMATCH" in reason or reason == "NO_CERTIFICATE_ASSIGNED":
            problem = f"is not the key of the first certificate in {certificate}"
        elif "TOO_" in reason:
            problem = f"or its certificate is too weak ({reason}); use P-256 or 2048-bit RSA"
        else:
            problem = "must hold a whole private key in PEM form (BEGIN PRIVATE KEY)"
        raise InvalidArgumentError(f"{what} {key} {problem}") from None
    return content
