"""The data that probes run a model on, and how they compare and report its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_server.pipelines.memory import NoRoomError
from lodserve_server.pipelines.step import Run

_Result = TypeVar("_Result")

# Successive items take their values from these parts of the range, so that they differ on average.
_LEVELS = ((0.0, 1.0), (0.75, 1.0), (0.0, 0.25))
_TEXTS = ("One cat.", "A dog and a cat sat by the old door, and then they both went out.", "no")
# As a share of an output's largest value, how far rounding may move it with the size of a batch.
_ROUNDING = {2: 4e-3, 4: 1e-4, 8: 1e-9}


@dataclass
class Verdict:
    """What the probes found, in the terms of `Findings`."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    broken_rules: list[str] = field(default_factory=list)
    # Whether an item's answer depends on the other items of its call.
    mixes_items: bool = False


def varied(example: Array, shape: Sequence[int], item: int) -> Array:
    """Returns seeded values like the example's, and not all zero, since zeros hide mixing."""
    rng = np.random.default_rng([item, *shape])
    if example.dtype == object:
        is_bytes = example.size and isinstance(example.flat[0], bytes)
        return np.full(shape, example.flat[0] if is_bytes else _TEXTS[item % len(_TEXTS)], object)
    known = example[np.isfinite(example)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    if low == high:
        high = 255 if example.dtype == np.uint8 else low + 1
    if example.dtype.kind == "f" or example.dtype == np.uint8:
        start, end = _LEVELS[item % len(_LEVELS)]
        shares = start + (end - start) * rng.random(shape, np.float32)
        return np.asarray(low + (high - low) * shares).astype(example.dtype)
    # An integer may be an index, so only the example's own, or 0 and 1, are likely to be valid.
    choices = np.unique(known)
    if len(choices) < 2:
        choices = np.union1d(choices, [0, 1])
    picks = rng.integers(len(choices), size=shape)
    picks.flat[:1] = item % len(choices)
    return np.asarray(choices[picks]).astype(example.dtype)


def difference(got: Array, want: Array) -> float:
    """Returns the largest difference as a share of the largest value, or 0 if it is rounding."""
    if got.shape != want.shape:
        return np.inf
    if want.dtype.kind != "f":
        return 0.0 if np.array_equal(got, want) else np.inf
    finite = np.isfinite(want)
    if not np.array_equal(finite, np.isfinite(got)):
        return np.inf
    gap = float(np.abs(got[finite] - want[finite]).max(initial=0))
    share = gap and gap / float(max(np.abs(want[finite]).max(), np.abs(got[finite]).max()))
    return share if share > _ROUNDING[want.itemsize] else 0.0


def attempt(run: Run, probe: Callable[[], _Result]) -> _Result | None:
    """Returns None if the model refuses the probe. Either way, the probe's memory is given back."""
    held = run.memory.held
    try:
        return probe()
    except NoRoomError:
        raise  # The server's size says nothing about the model.
    except (InvalidArgumentError, TooLargeError):
        return None
    finally:
        run.memory.resize(held, "testing the model")
