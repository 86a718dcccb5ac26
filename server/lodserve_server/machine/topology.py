"""Cores and their speed classes, from sysfs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from lodserve_server.machine.kernel_files import positive_int, read_text

# An RK3588's two big clusters can be 6% apart; its little one is 20% slower by frequency alone.
_TOLERANCE = 0.1


@dataclass(frozen=True, slots=True)
class Core:
    cpu: int
    core_class: int  # 0 is the fastest.
    capacity: int | None
    max_khz: int | None


def read_cores(cpus: Collection[int], root: Path = Path("/")) -> tuple[Core, ...]:
    """The online cores among `cpus`, in CPU order, classed against one another."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in sorted(set(cpus))}
    online = {cpu: at for cpu, at in folders.items() if read_text(at / "online") != "0"}
    capacities = [positive_int(read_text(at / "cpu_capacity")) for at in online.values()]
    clocks = [positive_int(read_text(at / "cpufreq/cpuinfo_max_freq")) for at in online.values()]
    classes = _classes(capacities)
    # A device tree without capacities gives every core the same one, however they differ.
    if not any(classes):
        classes = _classes(clocks)
    return tuple(map(Core, online, classes, capacities, clocks))


def _classes(speeds: Sequence[int | None]) -> list[int]:
    """Each speed's class. All are in one class if any is unknown."""
    known = [speed for speed in speeds if speed is not None]
    if len(known) < len(speeds):
        return [0] * len(speeds)
    floors: list[float] = []
    for speed in sorted(known, reverse=True):
        if not floors or speed < floors[-1]:
            floors.append(speed * (1 - _TOLERANCE))
    return [sum(speed < floor for floor in floors) for speed in known]
