"""Times operators on a pinned worker, and sums up timings."""

import asyncio
import time
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lodserve_kernels import run
from lodserve_proto.errors import InternalError
from lodserve_server.cli.checkup.cases import Case, difference
from lodserve_server.machine.core_plan import Core

if TYPE_CHECKING:
    from lodserve_kernels.pool import Pool

_FEWEST_CALLS = 5
# A warm-up of this share of the timed span lets the governor raise the clock.
_WARM_UP_SHARE = 0.2
# Ctrl-C cannot interrupt a worker, so the span is split into short jobs.
_LONGEST_JOB_SECONDS = 0.25


def summary(latencies: Sequence[float], seconds: float) -> dict[str, Any]:
    names = ("min", "p50", "p95", "p99", "max")
    values = np.percentile(latencies, [0, 50, 95, 99, 100]).tolist() if latencies else [None] * 5
    return {
        "calls": len(latencies),
        "calls_per_second": len(latencies) / seconds,
        "latency_seconds": dict(zip(names, values, strict=True)),
    }


def time_kernel(case: Case, core: Core, seconds: float) -> dict[str, Any]:
    """One call after another on one worker, each with its checks and its output's allocation."""
    return asyncio.run(_time_kernel(case, core, seconds))


async def _time_kernel(case: Case, core: Core, seconds: float) -> dict[str, Any]:
    from lodserve_kernels.pool import Pool  # Compiled, so not in a client-only install.

    result = run(case.target, case.inputs, case.attrs)
    if case.answer and (problem := difference(result, case.answer)):
        raise InternalError(f"{case.target} gave a wrong answer: {problem}; run lodserve doctor")
    pool = Pool([(core.cpu, core.core_class)], pin=True)
    try:
        await _repeat_on(pool, case, seconds * _WARM_UP_SHARE)
        latencies = await _repeat_on(pool, case, seconds)
        pinned = pool.workers()[0].pinned
    finally:
        pool.close()
    place = {"core_class": core.core_class, "cpu": core.cpu, "pinned": pinned}
    return place | summary(latencies, sum(latencies))


async def _repeat_on(pool: "Pool", case: Case, seconds: float) -> Sequence[float]:
    latencies = array("d")

    def repeat(until: float) -> None:
        while (start := time.perf_counter()) < until or len(latencies) < _FEWEST_CALLS:
            run(case.target, case.inputs, case.attrs)
            latencies.append(time.perf_counter() - start)

    end = time.perf_counter() + seconds
    while (now := time.perf_counter()) < end or not latencies:
        await pool.run(repeat, (min(end, now + _LONGEST_JOB_SECONDS),), None)
    return latencies
