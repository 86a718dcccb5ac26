"""The fields of the status that the system's files give."""

import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from lodserve_proto.v1.inference_pb2 import Temperature
from lodserve_server.machine import sensors
from lodserve_server.machine.allocator import resident_bytes


def board_status(root: Path = Path("/")) -> dict[str, Any]:
    """Reads the files at most once a second, since a sensor can hold up the event loop."""
    return _read(root, int(time.monotonic()))


@lru_cache(1)
def _read(root: Path, second: int) -> dict[str, Any]:
    used, limit = sensors.memory(root) or (0, 0)
    return {
        "resident_bytes": resident_bytes() or 0,
        "memory_used_bytes": used,
        "memory_limit_bytes": limit,
        "temperatures": [
            Temperature(zone=zone, type=kind, celsius=celsius)
            for zone, kind, celsius in sensors.temperatures(root)
        ],
    }
