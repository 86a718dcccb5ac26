"""An object in a child process, so that its crash or hang cannot take `tune` with it."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

from lodserve_proto.errors import LodserveError
from lodserve_server.machine.libraries import prepare_libraries

_MAIN = f"from {__name__} import answer; answer()"


class ChildError(Exception):
    """The message says why the child gave no answer."""


class Child:
    """Leaving its `with` block ends the process, and any that it started."""

    def __init__(self, scratch: Path, seconds: float) -> None:
        self._seconds = seconds
        self._connection, theirs = Pipe()
        self._output = TemporaryFile(dir=scratch)  # noqa: SIM115
        with theirs:
            # The child's standard input stays open and silent for as long as this process lives.
            self._process = subprocess.Popen(
                [sys.executable, "-B", "-P", "-c", _MAIN, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "TMPDIR": str(scratch)},
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError), self._process, self._output, self._connection:
            os.killpg(self._process.pid, signal.SIGKILL)

    def create(self, factory: Callable[..., object], *arguments: Any) -> None:
        """Makes the object whose methods `call` then runs."""
        self._request(factory, arguments, "create")

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._request(method, arguments, "method")

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._request(function, arguments, "function")

    def _request(self, function: Callable[..., Any], arguments: tuple[Any, ...], kind: str) -> Any:
        try:
            self._connection.send((function, arguments, kind))
            if not self._connection.poll(self._seconds):
                raise ChildError(f"it took more than {self._seconds:g} s (--timeout)")
            problem, result = self._connection.recv()
        except (EOFError, OSError):
            raise ChildError(self._last_words()) from None
        if problem:
            raise ChildError(problem)
        return result

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._seconds)
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"it {ending(self._process.returncode or 0)}", *lines[-1:]])


def ending(code: int) -> str:
    return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def answer() -> None:
    """The child's main loop."""
    prepare_libraries()
    threading.Thread(target=_end_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection, own = Connection(int(sys.argv[1])), None
    os.set_inheritable(connection.fileno(), False)
    while True:
        try:
            function, arguments, kind = connection.recv()
            result = function(own, *arguments) if kind == "method" else function(*arguments)
            if kind == "create":
                own, result = result, None
            connection.send((None, result))
        except Exception as error:
            connection.send((_explained(error), None))


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def _explained(error: BaseException) -> str:
    if not isinstance(error, LodserveError):
        return f"{type(error).__name__}: {error}"
    # There is no server's log to refer to.
    text, log, _ = str(error).partition("; the server's log")
    return f"{text}: {_explained(error.__cause__)}" if log and error.__cause__ else str(error)
