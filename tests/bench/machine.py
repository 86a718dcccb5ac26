"""The machine that a report comes from, without anything that names it or its owner."""

import os
import platform
import re
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

from lodserve_server.cli.checkup.box import read_box
from lodserve_server.machine.core_plan import plan_cores

INT8 = {"avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm"}


def int8_instructions():
    return ", ".join(sorted(INT8.intersection(Path("/proc/cpuinfo").read_text().split()))) or "none"


def describe():
    plan = plan_cores("auto")
    box = read_box(plan)
    kinds = Counter((cpu.core_class, cpu.max_mhz, cpu.governor) for cpu in box.cpus if cpu.allowed)
    cores = [
        f"{count} of class {rank}"
        + (f", up to {mhz} MHz" if mhz else "")
        + (f", governor {governor}" if governor else "")
        for (rank, mhz, governor), count in kinds.items()
    ]
    # The rest of a kernel's release may name whoever built it.
    kernel = re.match(r"[\d.]*", platform.release())[0]
    commit = _output("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty")
    return {
        "model": box.model or "unknown",
        "CPU": ", ".join([box.machine, *re.findall(r"(?m)^ *Model name: *(.+)", _output("lscpu"))]),
        "cores": "; ".join(cores),
        "workers": f"{len(plan.cores)}"
        + (f", under a quota of {plan.quota:g}" if plan.quota else ""),
        "kernels": box.isa,
        "VNNI or dot-product instructions": int8_instructions(),
        "memory": f"{(box.memory_limit_bytes or 0) / 2**30:.1f} GiB",
        "pages": f"{box.page_bytes >> 10} KiB",
        "system": f"{_distribution()}, Linux {kernel}, {' '.join(platform.libc_ver())}",
        "Python": platform.python_version(),
        "lodserve": f"{box.versions['lodserve']} {commit}".strip(),
    }


def strain():
    """What could slow the timings: other work, and heat."""
    celsius = read_box(plan_cores("auto")).celsius
    return f"load average {os.getloadavg()[0]:.1f}" + (f", {celsius:.0f} °C" if celsius else "")


def _distribution():
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return "an unknown distribution"


def _output(*command):
    with suppress(OSError):
        env = os.environ | {"LC_ALL": "C"}
        return subprocess.run(command, capture_output=True, text=True, env=env).stdout.strip()
    return ""
