"""Which cores get a worker, and why."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.machine.cgroup import cpu_quota
from lodserve_server.machine.topology import Core, read_cores

__all__ = ["Core", "CorePlan", "format_cpus", "plan_cores"]

_NAMED_CHOICES = ("auto", "big", "little", "all")


@dataclass(frozen=True, slots=True)
class CorePlan:
    choice: str
    cores: tuple[Core, ...]  # One worker each, in CPU order.
    allowed: tuple[Core, ...]
    quota: float | None  # In CPUs.
    reason: str


def plan_cores(
    choice: str,
    *,
    root: Path = Path("/"),
    allowed: Collection[int] | None = None,
    strict: bool = True,
) -> CorePlan:
    """Plans for auto, big, little, all or a list like 0-3,6, within the affinity mask.

    A CPU quota caps the named choices. A list is taken as given, and unless `strict` it may name
    CPUs that are gone.
    """
    usable = read_cores(os.sched_getaffinity(0) if allowed is None else allowed, root)
    if not usable:
        raise InvalidArgumentError("cores: none of the allowed CPUs is online")
    quota = cpu_quota(root)
    name = choice.strip().lower()
    named = name in _NAMED_CHOICES
    cores, reason = _by_class(name, usable) if named else _listed(choice, usable, strict)

    # The quota is rounded down, because workers that overspend it all stall until its next period.
    if quota is not None and len(cores) > (most := max(1, int(quota))):
        if named:
            cores = sorted(cores, key=lambda core: (core.core_class, -(core.capacity or 0)))[:most]
            reason += f", cut to {_cpus_of(cores)} by a CPU quota of {quota:g}"
        else:
            reason += f", though a CPU quota of {quota:g} will throttle {len(cores)} busy workers"
    in_order = tuple(core for core in usable if core in cores)
    return CorePlan(name, in_order, usable, quota, f"Using {reason}.")


def format_cpus(cpus: Iterable[int]) -> str:
    """The kernel's list format: "0-3,6"."""
    runs = groupby(enumerate(sorted(set(cpus))), key=lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans)


def _by_class(name: str, usable: Sequence[Core]) -> tuple[list[Core], str]:
    slowest = max(core.core_class for core in usable)
    classes: Collection[int]
    if name == "all":
        classes, which = range(slowest + 1), "every allowed core ({})"
    elif slowest == 0:
        classes, which = [0], "every allowed core ({}), as none is known to be faster"
    elif name == "little":
        classes, which = [slowest], "the slowest class of cores ({})"
    elif name == "auto" and sum(core.core_class == 0 for core in usable) == 1:
        classes, which = [0, 1], "the two fastest classes ({}), as the fastest is a single core"
    else:
        classes, which = [0], "the fastest class of cores ({})"
    cores = [core for core in usable if core.core_class in classes]
    return cores, which.format(_cpus_of(cores))


def _listed(choice: str, usable: Sequence[Core], strict: bool) -> tuple[list[Core], str]:
    cpus: set[int] = set()
    for item in choice.split(","):
        span = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", item.strip())
        if not span:
            raise InvalidArgumentError(
                f"cores is {shown(choice)}, but must be {', '.join(_NAMED_CHOICES)} "
                "or a list of CPUs like 0-3,6"
            )
        first, last = int(span[1]), int(span[2] or span[1])
        if first > last:
            raise InvalidArgumentError(
                f"cores is {shown(choice)}, but the range {span[0]} runs backwards"
            )
        cpus.update(range(first, last + 1))
    outside = cpus - {core.cpu for core in usable}
    if outside and strict:
        raise InvalidArgumentError(
            f"cores is {shown(choice)}, but this process may not use CPU {format_cpus(outside)}: "
            f"its affinity mask allows {_cpus_of(usable)}"
        )
    cores = [core for core in usable if core.cpu in cpus]
    if not cores:
        cores, reason = _by_class("auto", usable)
        return cores, f"{reason}; none of the listed cores ({format_cpus(cpus)}) is left"
    lost = f", without CPU {format_cpus(outside)}, which it may no longer use" if outside else ""
    return cores, f"the listed cores ({_cpus_of(cores)}){lost}"


def _cpus_of(cores: Iterable[Core]) -> str:
    return format_cpus(core.cpu for core in cores)
