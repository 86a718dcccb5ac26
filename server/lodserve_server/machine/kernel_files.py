"""Kernel files, any of which may be missing, forbidden or busy."""

from pathlib import Path


def read_text(path: Path) -> str:
    """The file's stripped text, or an empty string if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read().decode(errors="surrogateescape").strip()
    except OSError:
        return ""


def positive_int(text: str) -> int | None:
    """None for anything else, such as "max", "-1" or "<unknown>"."""
    return int(text) if text.isdecimal() and int(text) > 0 else None
