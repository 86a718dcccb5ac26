"""Reloads credentials when their files change."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from lodserve_proto.credentials import read_file
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.logs import fields

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5

_Value = TypeVar("_Value")


class Rotating(Generic[_Value]):
    """A value that is loaded from files. `value` is the last result of `load` that succeeded."""

    def __init__(self, name: str, files: Sequence[Path], load: Callable[[], _Value]) -> None:
        self._name = name
        self._files = files
        self._load = load
        self._seen = self._tried = self._contents()
        self.value = load()

    def look(self) -> None:
        """Reloads the value if the files have changed, and were the same at the previous call.

        Waiting for two equal readings skips half-written files: half a token would be accepted as a
        valid token.
        """
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._tried:
            return
        try:
            value = self._load()
        except InvalidArgumentError as error:
            log.warning("keeping the last good %s", self._name, extra=fields(error=str(error)))
        else:
            if self._contents() != self._seen:
                return
            self.value = value
            log.info("reloaded the %s", self._name)
        self._tried = self._seen

    def _contents(self) -> list[bytes | None]:
        """Reads the files whole, as times and inodes can miss a swapped link or a quick rewrite."""
        return [_content(file) for file in self._files]


def _content(file: Path) -> bytes | None:
    try:
        return read_file("", file)
    except InvalidArgumentError:
        return None


@contextmanager
def reloading(credentials: Sequence[Rotating[Any]]) -> Iterator[None]:
    """Polls the credentials' files on a separate thread, so that a slow disk delays no call."""
    stopped = threading.Event()

    def poll() -> None:
        while not stopped.wait(_POLL_SECONDS):
            for each in credentials:
                try:
                    each.look()
                # The thread must survive any error, or a removed token would stay valid.
                except Exception:
                    log.exception("cannot look for new credentials")

    if credentials:
        threading.Thread(target=poll, name="lodserve-credentials", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
