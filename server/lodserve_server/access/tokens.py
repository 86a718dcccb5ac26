"""Bearer tokens."""

import hashlib
import hmac
from collections.abc import Iterable
from pathlib import Path

from lodserve_proto.credentials import TOKEN_KEY, read_tokens
from lodserve_server.access.rotation import Rotating


class Tokens(Rotating[list[bytes]]):
    """The accepted tokens, reloaded when their file changes.

    Tokens are compared as digests, so that timing reveals nothing about them, not even their
    length.
    """

    def __init__(self, file: Path) -> None:
        super().__init__(
            "tokens", [file], lambda: [*map(_digest, read_tokens("--token-file", file))]
        )

    def objection(self, metadata: Iterable[tuple[str, str | bytes]]) -> str | None:
        """Returns the reason to refuse a call with this metadata, or None to accept it."""
        for key, value in metadata:
            if key == TOKEN_KEY:
                scheme, _, token = str(value).partition(" ")
                if scheme.lower() != "bearer":
                    break
                given, known = _digest(token.strip()), False
                for digest in self.value:
                    known |= hmac.compare_digest(given, digest)
                return None if known else "the token is not one that this server accepts"
        return "this server needs a token, sent as the metadata `authorization: Bearer TOKEN`"


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
