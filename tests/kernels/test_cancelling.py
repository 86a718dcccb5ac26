"""A kernel whose work is one long item notices by itself that nobody wants the result."""

import asyncio
import os
import threading

import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_kernels.pool import Pool
from lodserve_proto.errors import CancelledError
from support.nms import OPEN, apart

MANY_BOXES = {"BBoxes": apart(3000), "Scores": np.ones((1, 1, 3000), np.float32)}
LARGE_REGIONS = {
    "X": np.ones((1, 1, 64, 64), np.float32),
    "ROIs": np.float32([[0, 0, 64, 64]] * 200),
    "RoisNum": [200],
}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("matrix_nms", MANY_BOXES, OPEN),
        ("multiclass_nms3", MANY_BOXES, OPEN),
        ("roi_align", LARGE_REGIONS, {}),
    ],
)
def test_a_long_kernel_notices_that_it_was_cancelled(op, inputs, attrs):
    started, cancelled, stopped = (threading.Event() for _ in range(3))

    def work():
        started.set()
        cancelled.wait()
        with pytest.raises(CancelledError):
            run(op, inputs, attrs)
        stopped.set()

    async def main():
        pool = Pool([(min(os.sched_getaffinity(0)), 0)], pin=False)
        call = asyncio.create_task(pool.run(work, (), None))
        await asyncio.to_thread(started.wait)
        call.cancel()
        await asyncio.wait([call])
        cancelled.set()
        pool.close()

    asyncio.run(main())
    assert stopped.is_set()
