"""Lists the files of a pipeline's folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def walk(folder: Path, enters: Callable[[str], bool]) -> Iterator[str]:
    """Yields the relative name of each file, in the same order on every machine.

    It follows links, as a ConfigMap's volume needs, but never to a folder that it is inside of.
    It skips Python's caches, and the hidden files that editors and rsync create.
    """
    pending: list[tuple[str, tuple[Path, ...]]] = [("", (Path(os.path.abspath(folder)).parent,))]  # noqa: PTH100
    while pending:
        prefix, around = pending.pop(0)
        real = Path(os.path.realpath(folder / prefix))
        if prefix and any(each.is_relative_to(real) for each in around):
            continue
        try:
            with os.scandir(real) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__pycache__":
                continue
            name = prefix + entry.name
            if os.path.isfile(entry):  # noqa: PTH113  This one never raises.
                yield name
            elif os.path.isdir(entry) and enters(name):  # noqa: PTH112
                pending.append((f"{name}/", (*around, real)))
