"""Operators run on a pool, as the server runs them."""

import asyncio
import os

from lodserve_kernels import run
from lodserve_kernels.pool import Pool


def run_on_workers(count, name, inputs, attrs=None):
    results = {}

    async def main():
        pool = Pool([(min(os.sched_getaffinity(0)), 0)] * count, pin=False)
        try:
            await pool.run(lambda: results.update(run(name, inputs, attrs)), (), None)
        finally:
            pool.close()

    asyncio.run(main())
    return results
