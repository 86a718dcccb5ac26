"""Reads a pipeline's text files, in the encodings and line endings that editors save."""

import codecs
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError


def read_bytes(path: Path) -> bytes:
    """Errors give only the file's name, since clients see them in the server's status."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path.name}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 with a byte-order mark, and turns every line ending into a newline."""
    raw = read_bytes(path)
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(
            f"line {line} of {path.name} is not UTF-8; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InvalidArgumentError(f"{path.name} is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
