"""What would make this box faster, by topic."""

from collections.abc import Iterator

from lodserve_server.cli.checkup.box import Box, Cpu
from lodserve_server.machine.core_plan import CorePlan, format_cpus

_HOT_CELSIUS = 80  # Where a Raspberry Pi starts to slow down; others follow by 85 or so.
_FULL_MEMORY = 0.9
_OFTEN_THROTTLED = 0.01
_CAPPED_CLOCK = 0.95


def advise(box: Box, plan: CorePlan) -> dict[str, str]:
    planned = {core.cpu for core in plan.cores}
    workers = [cpu for cpu in box.cpus if cpu.cpu in planned]
    return dict([*_placement(box, workers), *_clocks(workers), *_conditions(box)])


def _placement(box: Box, workers: list[Cpu]) -> Iterator[tuple[str, str]]:
    if box.quota_cpus and box.quota_cpus < sum(cpu.allowed for cpu in box.cpus):
        yield (
            "quota",
            f"A CPU quota of {box.quota_cpus:g} stalls every thread once it is spent. Give whole "
            f"cores instead: --cpuset-cpus {_listed(workers)} rather than --cpus in Docker, "
            "AllowedCPUs rather than CPUQuota in systemd, the static CPU policy in Kubernetes.",
        )
    if (box.throttled_share or 0) >= _OFTEN_THROTTLED:
        yield (
            "throttling",
            f"The quota ran out in {box.throttled_share:.0%} of its periods. Raise or remove it.",
        )
    fastest = [cpu for cpu in box.cpus if cpu.core_class == 0]
    if not any(cpu.allowed for cpu in fastest):
        yield (
            "cpuset",
            f"The cpuset leaves out the fastest cores. Try --cpuset-cpus {_listed(fastest)}.",
        )
    elif not any(cpu in fastest for cpu in workers):
        yield "cores", f"No worker is on the fastest cores ({_listed(fastest)}). Try --cores auto."


def _clocks(workers: list[Cpu]) -> Iterator[tuple[str, str]]:
    if governed := [cpu for cpu in workers if cpu.governor not in (None, "performance")]:
        names = " and ".join(sorted({str(cpu.governor) for cpu in governed}))
        yield (
            "governor",
            f"Under {names}, a call may find CPU {_listed(governed)} at a low clock. For steady "
            "latency, run on the host: "
            f"cpupower -c {_listed(governed)} frequency-set -g performance",
        )
    capped = [
        cpu
        for cpu in workers
        if cpu.limit_mhz and cpu.max_mhz and cpu.limit_mhz < _CAPPED_CLOCK * cpu.max_mhz
    ]
    if capped:
        yield (
            "clock",
            f"CPU {_listed(capped)} is held to {capped[0].limit_mhz} of {capped[0].max_mhz} MHz. "
            "Check the cooling, scaling_max_freq and the power mode (nvpmodel on a Jetson).",
        )


def _conditions(box: Box) -> Iterator[tuple[str, str]]:
    if (box.celsius or 0) >= _HOT_CELSIUS:
        yield "heat", f"At {box.celsius:.0f} °C a CPU slows down. Add a heat sink or a fan."
    used, limit = box.memory_used_bytes, box.memory_limit_bytes
    if used and limit and used >= _FULL_MEMORY * limit:
        yield "memory", f"Memory is {used / limit:.0%} full. Free some, or raise the limit."
    if box.isa != box.supported_isas[0]:
        yield (
            "isa",
            f"LODSERVE_ISA picks {box.isa}, but this CPU runs {box.supported_isas[0]}. Unset it.",
        )


def _listed(cpus: list[Cpu]) -> str:
    return format_cpus(cpu.cpu for cpu in cpus)
