"""Which files in its own folder a pipeline's Python code reads, and which it writes."""

import os
import sys
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

# Each module of a pipeline holds its folder's FileUse in a global of this name.
USE_GLOBAL = "__lodserve_file_use__"

_MOST_NAMES = 1000

_uses: weakref.WeakValueDictionary[Path, "FileUse"] = weakref.WeakValueDictionary()


class FileUse:
    """Holds, for each relative name, the number of the last load since which it was so used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._prefixes = {f"{folder}/"}
        self._loads = 0
        self._read: dict[str, int] = {}
        self._written: dict[str, int] = {}

    @classmethod
    def of(cls, folder: Path) -> "FileUse":
        """All versions of a pipeline share one."""
        return _uses.setdefault(folder, cls(folder))

    def begin_load(self) -> None:
        self._loads += 1
        self._prefixes = {f"{self._folder}/", f"{os.path.realpath(self._folder)}/"}

    def outputs(self) -> set[str]:
        """The files that it writes. One that a later version only reads is no longer among them."""
        return {n for n, load in self._written.copy().items() if load >= self._read.get(n, 0)}

    def inputs(self) -> set[str]:
        return self._read.copy().keys() - self.outputs()

    def record(self, path: str, *, writes: bool) -> None:
        for prefix in self._prefixes:
            if path.startswith(prefix):
                names = self._written if writes else self._read
                names.pop(name := path.removeprefix(prefix), None)
                names[name] = self._loads
                if len(names) > _MOST_NAMES:
                    names.pop(next(iter(names.copy())), None)


@cache
def start_recording() -> None:
    """An audit hook cannot be removed, so only a pipeline with a Python step installs it."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        path, writes = args[0], bool(args[2] & (os.O_WRONLY | os.O_RDWR))
    elif event == "os.rename":
        path, writes = args[1], True
    else:
        return
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get(USE_GLOBAL):
        frame = frame.f_back
    if frame and isinstance(path, str | bytes | os.PathLike):
        # An error here would fail the step's own call, as where the working directory is gone.
        with suppress(OSError):
            whole = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
            frame.f_globals[USE_GLOBAL].record(whole, writes=writes)
