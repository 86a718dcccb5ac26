"""Tries a load in a child process, for runtimes that crash on some damaged files."""

import signal
import subprocess
import sys
from pathlib import Path

from lodserve_server.runtimes.model import unusable


def try_load(path: Path, runtime: str, script: str, request: bytes) -> None:
    """`script` reads `request`. It prints nothing unless it has a reason to refuse the model."""
    prelude = f"import sys; sys.path[:] = {[str(folder) for folder in sys.path]!r}\n"
    command = [sys.executable, "-I", "-S", "-c", prelude + script]
    try:
        child = subprocess.run(command, input=request, capture_output=True, check=False)
    except OSError:
        return  # A system that cannot start the child, such as an emulator, can load sound files.
    if child.returncode == -signal.SIGKILL:
        raise MemoryError(f"the process that tried {path.name} was killed")
    if child.stdout or child.returncode < 0:
        reason = child.stdout.decode(errors="replace") or f"it crashes {runtime}"
        lines = child.stderr.decode(errors="replace").splitlines()
        said = [f"{runtime} says: {line}" for line in lines if not line.startswith("INFO")]
        raise unusable(path, "; ".join([reason, *said[:1]]))
