"""Kernel files of a board, under a folder that stands for its root."""

import os
import sys

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def make_cgroups(root, memberships, mounts, files):
    write(root / "proc/self", {"cgroup": "\n".join(memberships), "mountinfo": "\n".join(mounts)})
    write(root / "sys/fs/cgroup", files)


def v1_mount(controllers, group="/"):
    return f"37 36 0:33 {group} /sys/fs/cgroup/{controllers} rw - cgroup cgroup rw,{controllers}"


def make_hot_board(root):
    """A container on a board that is hot, slowed down and nearly out of memory."""
    limits = {
        "cpu.stat": "usage_usec 9\nnr_periods 40\nnr_throttled 10\nthrottled_usec 1500000",
        "memory.max": 1000_000,
        "memory.current": 990_000,
        "memory.stat": "active_file 5\ninactive_file 40000",
    }
    make_cgroups(root, ["0::/"], [V2_MOUNT], limits)
    write(root / "sys/class/thermal/thermal_zone0", {"type": "soc-thermal", "temp": 86500})
    for cpu in os.sched_getaffinity(0):
        clocks = {"scaling_cur_freq": 600_000, "cpuinfo_max_freq": 2400_000}
        write(root / f"sys/devices/system/cpu/cpu{cpu}/cpufreq", clocks)


def command_on(root):
    """The real `lodserve`, but with its board's metrics read from under `root`."""
    script = f"""
import functools, pathlib
from lodserve_server import server
server.BoardCollector = functools.partial(server.BoardCollector, root=pathlib.Path({str(root)!r}))
import lodserve_server.__main__
"""
    return [sys.executable, "-c", script]
