"""The facts that explain a box's speed. Users publish them, so nothing here names the box."""

import os
import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from lodserve_kernels import isa
from lodserve_server.machine import sensors
from lodserve_server.machine.core_plan import CorePlan
from lodserve_server.machine.kernel_files import (
    numbered_entries,
    positive_int,
    read_name,
    read_text,
)
from lodserve_server.machine.topology import Core, read_cores

_CPUS = "sys/devices/system/cpu"
_PACKAGES = ("lodserve", "numpy", "grpcio", "protobuf")


@dataclass(frozen=True, slots=True)
class Cpu:
    cpu: int
    core_class: int  # Among all the box's cores, allowed or not.
    allowed: bool
    design: str | None  # On ARM, the implementer and part: 0x41:0xd0b is a Cortex-A76.
    capacity: int | None
    governor: str | None
    mhz: int | None
    limit_mhz: int | None
    max_mhz: int | None


@dataclass(frozen=True, slots=True)
class Box:
    model: str | None
    machine: str
    page_bytes: int
    isa: str
    supported_isas: list[str]
    cpus: list[Cpu]
    quota_cpus: float | None
    throttled_share: float | None  # Of the quota's periods, since the cgroup was made.
    memory_used_bytes: int | None
    memory_limit_bytes: int | None
    celsius: float | None
    versions: dict[str, str]


def read_box(plan: CorePlan, root: Path = Path("/")) -> Box:
    supported = isa.supported()
    allowed = {core.cpu for core in plan.allowed}
    present = set(numbered_entries(root / _CPUS, "cpu"))
    cpuinfo = read_name(root / "proc/cpuinfo")
    throttling, memory = sensors.throttling(root), sensors.memory(root)
    return Box(
        model=_model(cpuinfo, root),
        machine=platform.machine(),
        page_bytes=os.sysconf("SC_PAGE_SIZE"),
        isa=isa.current(),
        supported_isas=supported,
        cpus=[
            _cpu(core, core.cpu in allowed, cpuinfo, root)
            for core in read_cores(present | allowed, root)
        ],
        quota_cpus=plan.quota,
        throttled_share=throttling.throttled_periods / throttling.periods
        if throttling and throttling.periods
        else None,
        memory_used_bytes=memory.used_bytes if memory else None,
        memory_limit_bytes=memory.limit_bytes if memory else None,
        celsius=hottest(root),
        versions=_versions(),
    )


def hottest(root: Path = Path("/")) -> float | None:
    return max((zone.celsius for zone in sensors.temperatures(root)), default=None)


def _versions() -> dict[str, str]:
    return {
        **{package: metadata.version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        # The rest of a release's name is free text, and may say who built it.
        "kernel": re.split(r"[^\d.]", platform.release())[0],
        "libc": " ".join(platform.libc_ver()).strip(),
    }


def _model(cpuinfo: str, root: Path) -> str | None:
    # Docker hides the device tree, but a Raspberry Pi repeats its model in cpuinfo.
    tree = read_name(root / "sys/firmware/devicetree/base/model")
    return tree or _field("Model", cpuinfo) or _field("model name", cpuinfo)


def _cpu(core: Core, allowed: bool, cpuinfo: str, root: Path) -> Cpu:
    section = next(
        (text for text in cpuinfo.split("\n\n") if _field("processor", text) == str(core.cpu)), ""
    )
    part = _field("CPU part", section)
    cpufreq = root / _CPUS / f"cpu{core.cpu}/cpufreq"
    return Cpu(
        cpu=core.cpu,
        core_class=core.core_class,
        allowed=allowed,
        design=part and f"{_field('CPU implementer', section)}:{part}",
        capacity=core.capacity,
        governor=read_name(cpufreq / "scaling_governor") or None,
        mhz=_in_mhz(sensors.cpu_clock_hertz(core.cpu, root), 10**6),
        limit_mhz=_in_mhz(positive_int(read_text(cpufreq / "scaling_max_freq")), 1000),
        max_mhz=_in_mhz(core.max_khz, 1000),
    )


def _field(name: str, cpuinfo: str) -> str | None:
    found = re.search(rf"^{name}[ \t]*: (.+)$", cpuinfo, re.M)
    return found[1] if found else None


def _in_mhz(clock: int | None, per_mhz: int) -> int | None:
    return round(clock / per_mhz) if clock else None
