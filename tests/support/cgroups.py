"""A memory cap, as a container has."""

import os
from contextlib import contextmanager

from lodserve_server.machine.cgroup import controller_folders


@contextmanager
def memory_cap(size):
    """Yields a command prefix that runs a program within `size` bytes. It needs root."""
    own = max(controller_folders("memory"), key=lambda folder: len(folder.parts))
    is_v1 = (own / "memory.limit_in_bytes").exists()
    # Under v2, a group that holds processes cannot share its memory out among children.
    parent = own if is_v1 or not (own / "memory.max").exists() else own.parent
    group = parent / f"lodserve-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(size))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()
