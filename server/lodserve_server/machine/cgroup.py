"""This process's control groups, in v1, v2 and hybrid layouts."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from lodserve_server.machine.kernel_files import positive_int, read_text

_QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


def controller_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """The folder of this process's group, then those of its visible parents. Each may set a limit.

    They are v1 folders if a v1 hierarchy holds the controller, else v2 ones, so read the file
    names of both versions. The list is empty if no hierarchy is mounted.
    """
    memberships = re.findall(r"^\d+:([^:\n]*):(.+)$", read_text(root / "proc/self/cgroup"), re.M)
    groups = {name: group for names, group in memberships for name in names.split(",")}
    hierarchy = controller if controller in groups else ""  # The v2 hierarchy has no name.
    if hierarchy not in groups:
        return []
    group = PurePosixPath(groups[hierarchy])
    folders: list[Path] = []
    for mounted_group, mount_point in _mounts(hierarchy, root):
        # A container's mount starts at its own group, which a namespace also renames to "/".
        if not group.is_relative_to(mounted_group):
            continue
        inner = group.relative_to(mounted_group)
        if ".." not in inner.parts and len(inner.parts) >= len(folders) - 1:
            folders = [mount_point / folder for folder in (inner, *inner.parents)]
    return folders


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU time limit on this process, in CPUs."""
    return min(filter(None, map(_quota_in, controller_folders("cpu", root))), default=None)


def quota_files(root: Path = Path("/")) -> list[Path]:
    """The files that `cpu_quota` depends on."""
    files = (folder / name for folder in controller_folders("cpu", root) for name in _QUOTA_FILES)
    # In v2 a parent can enable the controller later, which makes cpu.max appear.
    return [file for file in files if file.name == "cpu.max" or read_text(file)]


def _quota_in(folder: Path) -> float | None:
    v2_text, *v1_texts = (read_text(folder / name) for name in _QUOTA_FILES)
    words = v2_text.split() if len(v2_text.split()) == 2 else v1_texts
    quota, period = map(positive_int, words)
    return quota / period if quota and period else None


def _mounts(hierarchy: str, root: Path) -> Iterator[tuple[str, Path]]:
    """The group at the top of each mount of a hierarchy, and where that mount is."""
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S* (\S+)$",
        read_text(root / "proc/self/mountinfo"),
        re.M,
    )
    for group, mount_point, kind, options in mounts:
        if hierarchy in options.split(",") if hierarchy else kind == "cgroup2":
            yield _unescaped(group), root / _unescaped(mount_point)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
