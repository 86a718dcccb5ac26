"""Kernel files, any of which may be missing, forbidden or busy."""

import re
from pathlib import Path


def read_text(path: Path) -> str:
    """The file's stripped text, or an empty string if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            # The read gives None for EAGAIN, which is how a powered-off sensor answers.
            return (file.read() or b"").decode(errors="surrogateescape").strip()
    except OSError:
        return ""


def read_name(path: Path) -> str:
    """Like `read_text`, but always valid Unicode, so that it can be printed or exported."""
    return read_text(path).encode(errors="replace").decode().rstrip("\0")


def numbered_entries(folder: Path, prefix: str) -> dict[int, Path]:
    """A folder's entries such as cpu0 and cpu1, in order. Empty if it cannot be listed."""
    try:
        found = [re.fullmatch(f"{prefix}([0-9]+)", entry.name) for entry in folder.iterdir()]
    except OSError:
        return {}
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def positive_int(text: str) -> int | None:
    """The number, or None for any other text, such as "max", "-1" or "<unknown>"."""
    return int(text) if text.isdecimal() and int(text) > 0 else None
