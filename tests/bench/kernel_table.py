"""Finds the rows of every operator family, and measures them."""

import ctypes
import importlib
import pkgutil

from bench import families, peers
from bench.row import COPY, OURS, Disagreement, best_times

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def all_rows():
    for module in pkgutil.iter_modules(families.__path__):
        yield from importlib.import_module(f"{families.__name__}.{module.name}").rows()


def measure(rows, rounds):
    """One result for each row. A row on which the sides disagree has an error, and no times."""
    _keep_freed_memory()
    for row in rows:
        result = {"name": row.name, "data": row.data}
        try:
            times = best_times(row.checked_sides(), rounds)
        except Disagreement as error:
            yield result | {"error": str(error)}
            continue
        fastest = min(times.keys() & peers.MODULES, key=times.get, default=None)
        yield result | {
            "microseconds": times,
            "fastest_peer": fastest,
            "speedup": times[fastest] / times[OURS] if fastest else None,
            "times_copy": times[OURS] / times[COPY] if COPY in times else None,
        }


def _keep_freed_memory():
    """Otherwise a side that allocates pays for page faults, depending on which ran before it."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
