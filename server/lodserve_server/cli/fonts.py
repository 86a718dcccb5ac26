"""Finds a font for a text. Importing this module needs Pillow."""

import subprocess
from contextlib import suppress
from functools import lru_cache
from typing import Any

from PIL import ImageFont


def font_for(text: str, size: int) -> Any:
    """Pillow's own font covers little beyond ASCII, so other text gets one of the system's."""
    needed = frozenset(char for char in text if not char.isascii())
    return _font(_system_font(needed) if needed else None, size)


@lru_cache(256)
def _font(face: tuple[str, int] | None, size: int) -> Any:
    if face:
        with suppress(OSError):  # A font of bitmaps has only some sizes.
            return ImageFont.truetype(face[0], size, face[1])
    return ImageFont.load_default(size)


@lru_cache(1024)
def _system_font(characters: frozenset[str]) -> tuple[str, int] | None:
    """Returns the file and the face in it that fontconfig picks, or None without fontconfig."""
    pattern = "sans:charset=" + " ".join(f"{ord(char):x}" for char in characters)
    try:
        match = subprocess.check_output(
            ["fc-match", "--format=%{index} %{file}", pattern], text=True, stderr=subprocess.DEVNULL
        )
        index, file = match.split(" ", 1)
        return file, int(index)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
