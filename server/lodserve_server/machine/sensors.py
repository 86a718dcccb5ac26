"""Why a board may be slow: quota, clocks, heat and memory, as the kernel reports them now."""

import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

from lodserve_server.machine.cgroup import controller_folders
from lodserve_server.machine.kernel_files import (
    numbered_entries,
    positive_int,
    read_name,
    read_text,
)

# Each row names the limit's file, the usage's file and the prefix of memory.stat's keys.
# The first row is for cgroup v2, and the second for v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
# cgroup v1 writes "no limit" as a number near 2**63.
_UNLIMITED = 1 << 62


class Throttling(NamedTuple):
    periods: int
    throttled_periods: int
    throttled_seconds: float


class Temperature(NamedTuple):
    zone: str  # Such as thermal_zone0.
    kind: str  # Such as soc-thermal; several zones may share one.
    celsius: float


class Memory(NamedTuple):
    used_bytes: int
    limit_bytes: int


def throttling(root: Path = Path("/")) -> Throttling | None:
    """Summed over this process's group and its parents, as each counts only its own quota."""
    stats = [_numbers(folder / "cpu.stat") for folder in controller_folders("cpu", root)]
    stats = [stat for stat in stats if "nr_periods" in stat]
    if not stats:
        return None

    def total(key: str) -> int:
        return sum(stat.get(key, 0) for stat in stats)

    seconds = total("throttled_usec") / 1e6 + total("throttled_time") / 1e9
    return Throttling(total("nr_periods"), total("nr_throttled"), seconds)


def cpu_clock_hertz(cpu: int, root: Path = Path("/")) -> int | None:
    """The hardware's own figure where it may be read (by root), else the governor's."""
    for name in ("cpuinfo_cur_freq", "scaling_cur_freq"):
        path = root / f"sys/devices/system/cpu/cpu{cpu}/cpufreq/{name}"
        if kilohertz := positive_int(read_text(path)):
            return kilohertz * 1000
    return None


def temperatures(root: Path = Path("/")) -> list[Temperature]:
    """Every thermal zone with a real reading. A powered-off zone gives an error or -256 °C."""
    readings = [
        Temperature(zone.name, read_name(zone / "type"), int(text) / 1000)
        for zone in numbered_entries(root / "sys/class/thermal", "thermal_zone").values()
        if re.fullmatch(r"\d{1,10}|-\d{1,5}", text := read_text(zone / "temp"))
    ]
    # A Jetson's PMIC zone has no sensor, and always says 100 °C.
    return [reading for reading in readings if not reading.kind.startswith("PMIC")]


def memory(root: Path = Path("/"), *, without_cache: bool = False) -> Memory | None:
    """The lowest limit, a cgroup's or the machine's, and all that counts against that limit.

    Idle file cache is left out: it grows to fill any limit, but the kernel frees it on demand.
    `without_cache` also leaves out the cache of recently read files, such as a model's.
    """
    found = []
    for folder in controller_folders("memory", root):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            limit = positive_int(read_text(folder / limit_file))
            used = positive_int(read_text(folder / use_file))
            if limit and used and limit < _UNLIMITED:
                stat = _numbers(folder / "memory.stat")
                cache = stat.get(f"{prefix}inactive_file", 0)
                cache += stat.get(f"{prefix}active_file", 0) if without_cache else 0
                found.append(Memory(max(used - cache, 0), limit))
    kib = _numbers(root / "proc/meminfo")
    if kib.get("MemTotal") and "MemAvailable" in kib:
        found.append(Memory((kib["MemTotal"] - kib["MemAvailable"]) << 10, kib["MemTotal"] << 10))
    return min(found, key=lambda level: (level.limit_bytes, -level.used_bytes), default=None)


def memory_limit() -> int:
    """The container's limit, or else the machine's memory."""
    found = memory()
    return found.limit_bytes if found else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _numbers(path: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+):? +(\d+)", read_text(path), re.M)
    return {key: int(number) for key, number in pairs}
