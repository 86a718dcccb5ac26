"""Credentials that follow their files."""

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

_SECONDS_BETWEEN_LOOKS = 0.5

_Value = TypeVar("_Value")


class Rotating(Generic[_Value]):
    """`value` is what `load` last made of the files without an error."""

    def __init__(self, name: str, files: Sequence[Path], load: Callable[[], _Value]) -> None:
        self._name = name
        self._files = files
        self._load = load
        self._seen = self._tried = self._contents()
        self.value = load()

    def look(self) -> None:
        """Takes files only once two looks agree: half a token is a token too."""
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
        """Times and inodes would miss a swapped link, or a rewrite within one clock tick."""
        return [_content(file) for file in self._files]


def _content(file: Path) -> bytes | None:
    try:
        return read_file("", file)
    except InvalidArgumentError:
        return None


@contextmanager
def following(credentials: Sequence[Rotating[Any]]) -> Iterator[None]:
    """On a thread of its own, so that a slow disk holds no call."""
    stopped = threading.Event()

    def follow() -> None:
        while not stopped.wait(_SECONDS_BETWEEN_LOOKS):
            for each in credentials:
                try:
                    each.look()
                except Exception:  # Such as a lack of memory, which must not end revocation.
                    log.exception("cannot look for new credentials")

    if credentials:
        threading.Thread(target=follow, name="lodserve-credentials", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
