"""What `lodserve_kernels.run` adds to a tiny kernel: checks, planning, outputs and results."""

from functools import partial
from itertools import cycle

import numpy as np

from bench import data
from bench.row import Disagreement, best_times
from lodserve_kernels import Tensor, isa, run
from lodserve_kernels.plan_cache import MAX_PLANS
from lodserve_kernels.registry import find_operator
from lodserve_proto.tensor import as_tensors

KINDS = 2 * MAX_PLANS  # The cache has forgotten a shape by the time it comes again.
NMS = {"score_threshold": 0.5, "nms_top_k": 10, "keep_top_k": 10, "background_label": -1}

# An operator, its attributes, and its inputs for each of KINDS sizes.
CALLS = [
    ("softmax", {"axis": -1}, lambda n: {"X": data.normal(1, 8 + n)}),
    ("sequence_softmax", None, lambda n: {"X": Tensor(data.normal(8 + n), [[0, 3, 8 + n]])}),
    (
        "sequence_pool",
        {"pooltype": "SUM"},
        lambda n: {"X": Tensor(data.normal(8 + n, 4), [[0, 3, 8 + n]])},
    ),
    (
        "matrix_nms",
        NMS,
        lambda n: {
            "BBoxes": data.normal(1, 4 + n, 4),
            "Scores": data.normal(1, 1, 4 + n, scale=0.3),
        },
    ),
]


def measure(wanted, rounds):
    """A title, headings and lines, if a row is wanted."""
    lines = [
        [name, *figures(op, attrs, [make(size) for size in range(KINDS)], rounds)]
        for op, attrs, make in CALLS
        if wanted(name := f"tiny call, {op}")
    ]
    if lines:
        yield (
            f"Microseconds of a bare kernel call, and what run() adds to it, best of {rounds}",
            ["work", "kernel", "added, same shapes again", "added, new shapes"],
            lines,
        )


def figures(op, attrs, kinds, rounds):
    kernels = [bare_kernel(op, inputs, attrs) for inputs in kinds]
    runs = [partial(run, op, inputs, attrs) for inputs in kinds]
    kernel, added = compare(kernels[:1], runs[:1], rounds)
    return [f"{time:.1f}" for time in (kernel, added, compare(kernels, runs, rounds)[1])]


def compare(kernels, runs, rounds):
    def in_turn(calls):
        return lambda: [call() for call, _ in zip(cycle(calls), range(KINDS))]

    best = best_times([("kernel", in_turn(kernels)), ("run", in_turn(runs))], rounds)
    return best["kernel"] / KINDS, (best["run"] - best["kernel"]) / KINDS


def bare_kernel(op, inputs, attrs):
    """The compiled function, with its arguments and outputs made beforehand."""
    plan = find_operator(op).plan_afresh(as_tensors(inputs), attrs or {})
    buffers = [output.allocate() for output in plan.outputs.values()]
    isa.current()
    call = partial(isa.call_kernel, plan.work, (*buffers, *plan.args))
    call()
    bare = plan.results([buffer.copy() for buffer in buffers])
    for slot, tensor in run(op, inputs, attrs).items():
        if not np.array_equal(tensor.data, bare[slot].data):
            raise Disagreement(f"{op}: {slot} differs between run() and the bare kernel")
    return call
