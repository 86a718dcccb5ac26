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
TALL_MASKS = {
    "Prototypes": np.ones((1, 1, 1, 1), np.float32),
    "Coefficients": np.ones((50, 1), np.float32),
    "Boxes": np.float32([[0, 0, 1, 5000]] * 50),
    "Transform": np.float32([[1, 1, 0, 0, 1, 5000]]),
}
MANY_MAPS = {"X": np.ones((200, 1, 1, 1)), "Transform": np.float32([[1, 1, 0, 0, 99, 99]] * 200)}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("matrix_nms", MANY_BOXES, OPEN),
        ("multiclass_nms3", MANY_BOXES, OPEN),
        ("roi_align", LARGE_REGIONS, {}),
        ("decode_masks", TALL_MASKS, {"input_size": [1, 1]}),
        ("class_map", MANY_MAPS, {"input_size": [1, 1]}),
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
