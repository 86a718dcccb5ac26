"""Every operator's check and kernel, on every instruction set.

An input chooses an operator, one of its cases, and the mistakes to make in it.
"""

import random
import re
from pathlib import Path

import numpy as np

from fuzz.choices import Choices
from lodserve_kernels import _native, isa
from lodserve_kernels.registry import OPERATORS
from lodserve_kernels.tracker import Tracker, TrackerSettings
from support.any_request import is_answered, small_cases, spoiled

LONGEST = 96
MOST_MISTAKES = 8
TRACKED_VALUES = [0, 0.15, 0.9, 1, 8, 9, 10, 1e-30, 1e19, 3e38, -3e38, np.inf, np.nan]

CASES = [(operator, small_cases(operator)) for operator in OPERATORS.values()]
SOURCES = (Path(__file__).parents[2] / "kernels/src/ops").glob("*.cpp")
KERNELS = re.findall(r"LODSERVE_KERNEL\((\w+)", "".join(map(Path.read_text, SOURCES)))
assert KERNELS
GOALS = [f"operator {name}" for name in OPERATORS] + [f"kernel {name}" for name in sorted(KERNELS)]

_call_kernel, _called = _native.call_kernel, set()


def _note_and_call(name, args):
    _called.add(f"kernel {name}")
    _call_kernel(name, args)


_native.call_kernel = _note_and_call
# libFuzzer must know every library's counters before it starts.
for _name in reversed(isa.supported()):
    isa.select(_name)


def seeds():
    for index, (_, cases) in enumerate(CASES):
        for case in range(len(cases)):
            yield bytes([index, case, 0])
            yield bytes([index, case, 1, *((index + case) * k % 251 for k in range(37, 61))])


def check(data, reached):
    _call(Choices(data), reached)
    # Coverage alone starves the operators with few branches, so one more call is drawn evenly.
    _call(random.Random(data), reached)
    _track(random.Random(data), reached)


def _track(rng, reached):
    """The tracker is no operator, so it gets a few frames of its own."""
    tracker = Tracker(TrackerSettings(max_tracks=rng.choice([1, 5, 64])))
    _called.clear()
    for _ in range(3):
        rows = [rng.choices(TRACKED_VALUES, k=6) for _ in range(rng.randrange(40))]
        ids = tracker.update(np.float32(rows).reshape(-1, 6), rng.choice([1, 2, 10**9]))
        assert len(set(ids) - {-1}) == np.count_nonzero(ids != -1)
    reached.update(_called)


def _call(rng, reached):
    operator, cases = rng.choice(CASES)
    case = cases[rng.getrandbits(8) % len(cases)]
    request = spoiled(rng, operator, case, rng.randrange(MOST_MISTAKES))
    _called.clear()
    try:
        if is_answered(operator, request):
            reached.update([f"operator {operator.signature.name}", *_called])
    except Exception as error:
        error.add_note(str(request))
        raise
