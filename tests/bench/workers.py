"""One job at a time on the real pool: two pinned workers against one."""

import asyncio
import math
import os
import time
from contextlib import ExitStack, closing

import numpy as np

from bench import data
from bench.families import matrix_nms, pixels, roi_align
from bench.row import TURN_SECONDS, Disagreement
from bench.tables import ratio
from lodserve_kernels import Tensor
from lodserve_kernels.pool import Pool
from lodserve_kernels.registry import find_operator
from lodserve_proto.tensor import as_tensors

NMS = {"score_threshold": 0.01, "nms_top_k": 1000, "keep_top_k": -1, "background_label": -1}


def sequences(count):
    lengths = data.rng().integers(1, 51, count)
    return {"X": Tensor.from_lengths(data.normal(lengths.sum()), lengths)}


def detections(images):
    batch = matrix_nms.stand_in(20, 1000, normalized=True)
    return {slot: np.concatenate([array[:1]] * images) for slot, array in batch.items()}


def table_row(family, work):
    row = next(row for row in family.rows() if row.work.startswith(work))
    return row.op, row.inputs, row.attrs


JOBS = {
    "large, softmax 256x4096": lambda: ("softmax", {"X": data.normal(256, 4096)}, {}),
    "large, sequence_softmax 40000": lambda: ("sequence_softmax", sequences(40000), {}),
    "large, matrix_nms 8 images": lambda: ("matrix_nms", detections(8), NMS),
    "large, prepare_image antialias": lambda: table_row(pixels, "1080p antialias"),
    "large, roi_align 100 regions": lambda: table_row(roi_align, "100 regions"),
    "small, softmax 1x1000": lambda: ("softmax", {"X": data.normal(1, 1000)}, {}),
    "small, softmax 64x1000": lambda: ("softmax", {"X": data.normal(64, 1000)}, {}),
    "small, softmax 140x1000": lambda: ("softmax", {"X": data.normal(140, 1000)}, {}),
    "small, softmax 280x1000": lambda: ("softmax", {"X": data.normal(280, 1000)}, {}),
    "small, sequence_softmax 100": lambda: ("sequence_softmax", sequences(100), {}),
}


def measure(wanted, rounds):
    """A title, headings and lines, if a row is wanted and there are two cores."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    lines = []
    for work, make in JOBS.items():
        if len(cpus) == 2 and wanted(name := f"workers, {work}"):
            one, two = asyncio.run(best_times(cpus, *make(), rounds))
            lines.append([name, f"{one:.0f}", f"{two:.0f}", ratio(one / two)])
    if lines:
        yield (
            f"Microseconds from submitting a job to having its result, best of {rounds}",
            ["work", "one worker", "two workers", "speed-up"],
            lines,
        )


async def best_times(cpus, op, inputs, attrs, rounds):
    """One worker gets a turn on each core, since either may be the faster."""
    plan = find_operator(op).plan(as_tensors(inputs), attrs)
    buffers = [output.allocate() for output in plan.outputs.values()]
    args = (*buffers, *plan.args)
    first, second = ((cpu, 0) for cpu in cpus)
    best, answers = {1: math.inf, 2: math.inf}, set()
    with ExitStack() as stack:
        pools = [
            stack.enter_context(closing(Pool(cores, pin=True)))
            for cores in ([first], [first, second], [second], [second, first])
        ]
        for pool in pools:
            for buffer in buffers:
                buffer.fill(0)
            await pool.run(plan.work, args, None)
            answers.add(b"".join(buffer.tobytes() for buffer in buffers))
        if len(answers) > 1:
            raise Disagreement(f"{op} gives other bytes on two workers than on one")
        for pool in pools * rounds:
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                await pool.run(plan.work, args, None)
                best[pool.size] = min(best[pool.size], (time.perf_counter() - start) * 1e6)
    return best.values()
