"""Imports and starts OpenVINO, and puts its errors in our words."""

import os
import re
import sys
import threading
from functools import cache
from typing import Any, NamedTuple

from lodserve_server.machine.affinity import confined_to
from lodserve_server.runtimes.extras import import_extra

# OpenVINO has no exception type for a failed allocation, so we match the message.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate|Cannot allocate|out of memory", re.I)
# A message gives places in OpenVINO's source, failed conditions, whole nodes and whole paths.
_NOISE = re.compile(
    r"(?:Exception from|Check '.*' (?:failed )?at) \S+:\d+:?|FrontEnd API failed with \w+:?"
    r"|\[CPU\]|(?<=While validating node ')\S+::|(?<![^\s\"'])/\S+/(?=[^\s/]+\.[a-z]+\b)"
)
_NODE = re.compile(r"While validating node '(\w+) .*")
_MAX_REASON = 400
_starting = threading.Lock()


class Library(NamedTuple):
    core: Any
    cpus: set[int]  # Those that its threads use, for the life of the process.


def import_openvino() -> Any:
    # Importing OpenVINO reports to Google Analytics, unless it cannot import this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    # TBB would widen a pinned worker to every core for each run. This makes hwloc bind no thread.
    os.environ["HWLOC_THISSYSTEM"] = "0"
    return import_extra("openvino", "openvino")


def library() -> Library:
    """The first call confines OpenVINO's threads to the cores that its caller may use."""
    with _starting:
        return _start()


def is_started() -> bool:
    return bool(_start.cache_info().currsize)


@cache
def _start() -> Library:
    core, cpus = import_openvino().Core(), os.sched_getaffinity(0)
    # A write to a mapped weight file would change the answers, and a truncation raise SIGBUS.
    core.set_property({"ENABLE_MMAP": False})
    # TBB reads the main thread's affinity once, and gives it to every thread that it starts.
    with confined_to(cpus, os.getpid()):
        core.get_property("CPU", "FULL_DEVICE_NAME")  # This starts the CPU plug-in, and TBB.
    return Library(core, cpus)


def reason_of(error: Exception) -> str:
    """OpenVINO's message on one line. Raises MemoryError if that is what it reports."""
    reason = " ".join(_NODE.sub(r"in its \1 node:", _NOISE.sub("", str(error))).split())
    if _OUT_OF_MEMORY.search(reason):
        raise MemoryError(reason) from None
    return reason[:_MAX_REASON] or "a check of it failed"
