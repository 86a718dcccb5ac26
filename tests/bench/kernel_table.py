"""Finds the rows of every operator family, and measures them."""

import ctypes
import importlib
import pkgutil

from bench import families, peers
from bench.row import COPY, OURS, best_times
from bench.tables import figure, print_table, ratio
from lodserve_kernels import isa

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def all_rows():
    for module in pkgutil.iter_modules(families.__path__):
        yield from importlib.import_module(f"{families.__name__}.{module.name}").rows()


def measure(wanted, rounds, gaps):
    """One result for each row, but for those on which a side fails or disagrees."""
    results = []
    for row in all_rows():
        if wanted(row.name):
            _keep_freed_memory()
            with gaps.measuring(row.name):
                results.append(_result(row, best_times(row.checked_sides(), rounds)))
    return results


def _result(row, times):
    fastest = min(times.keys() & peers.MODULES, key=times.get, default=None)
    return {
        "name": row.name,
        "data": row.data,
        "microseconds": times,
        "fastest_peer": fastest,
        "speedup": times[fastest] / times[OURS] if fastest else None,
        "times_copy": times[OURS] / times[COPY] if COPY in times else None,
    }


def peer_versions(results):
    used = {column for result in results for column in result["microseconds"]}
    return peers.versions(column for column in peers.MODULES if column in used)


def show(results):
    versions = peer_versions(results)
    columns = [OURS, *versions, COPY]
    lines = [
        [
            result["name"],
            result["data"],
            *(figure(result["microseconds"].get(column)) for column in columns),
            ratio(result["speedup"]),
            ratio(result["times_copy"]),
        ]
        for result in results
    ]
    print(f"Kernels on {isa.current()}: microseconds for the fastest call, on one thread.")
    print_table(["work", "data", *columns, "fastest peer / ours", "ours / copy"], lines)
    print("Peers:", ", ".join(f"{name} {version}" for name, version in versions.items()))


def _keep_freed_memory():
    """Otherwise a side that allocates pays for page faults, depending on which ran before it."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
