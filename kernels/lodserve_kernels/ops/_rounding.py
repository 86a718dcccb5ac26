"""Brings numbers that float32 cannot hold to a float32 kernel without changing its answer.

Only a slot that is declared `unrounded` passes such numbers to its operator.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.plan import Plan
from lodserve_proto.dtypes import Array, changed_by
from lodserve_proto.errors import InvalidArgumentError

# Rounding a logit of this size moves a probability by 4 parts in a million at most.
_LARGE_LOGIT = 64
_BYTES_PER_ELEMENT = 16  # The copies that NumPy makes at most, besides those for sorting.
_BYTES_TO_SORT = 80
_SIGN = 1 << 31
_FLOAT32 = np.dtype(np.float32)

# The axis that an operator compares along, None for all of them, or the offsets of sequences.
Groups = int | Array | None


def is_wide(x: Array) -> bool:
    return x.dtype != _FLOAT32


def in_python(plan: Plan, x: Array, work: Callable[..., object], sorted_count: int = 0) -> Plan:
    """Replaces the plan's kernel by `work`, which takes the same arguments, if `x` is wide."""
    if not is_wide(x):
        return plan

    def quietly(*args: object) -> None:
        with np.errstate(all="ignore"):
            work(*args)

    scratch = plan.scratch + _BYTES_PER_ELEMENT * x.size + _BYTES_TO_SORT * sorted_count
    steps = plan.steps + 8 * x.size + 8 * sorted_count * sorted_count.bit_length()
    return replace(plan, work=quietly, scratch=scratch, steps=steps)


def rounding(plan: Plan, x: Array, rounded: Callable[[], Array], sorted_count: int = 0) -> Plan:
    """If `x` is wide, gives the plan's kernel what `rounded` returns in its place."""
    if not is_wide(x):
        return plan

    def work(*args: object) -> None:
        isa.call_kernel(str(plan.work), tuple(rounded() if arg is x else arg for arg in args))

    return in_python(plan, x, work, sorted_count)


def keeping_best(plan: Plan, x: Array, groups: Groups) -> Plan:
    """For a kernel that looks for the largest value of each group."""
    return rounding(plan, x, partial(untied, x, groups)) if is_wide(x) else plan


def keeping_differences(plan: Plan, x: Array, groups: Groups) -> Plan:
    """For a softmax, which depends only on the differences within each group."""
    return rounding(plan, x, partial(_centered_float32, x, groups)) if is_wide(x) else plan


def keeping_order(plan: Plan, scores: Array, threshold: float) -> Plan:
    """For NMS, which takes the scores above a threshold in their order."""
    if not is_wide(scores):
        return plan
    count = int(np.count_nonzero(scores > np.float64(threshold)))
    return rounding(plan, scores, partial(_ordered, scores, threshold), count)


def untied(x: Array, groups: Groups) -> Array:
    """Rounds `x`, but a smaller value never becomes equal to the largest of its group."""
    best, rounded = _largest(x, groups), x.astype(np.float32)
    tied = (x < best) & (rounded == best.astype(np.float32))
    np.nextafter(rounded, np.float32(-np.inf), out=rounded, where=tied)
    return rounded


def centered(x: Array, groups: Groups) -> Array:
    """Subtracts each group's largest value, where rounding would lose the differences from it."""
    best = _largest(x, groups)
    if x.dtype.kind == "f":
        large = np.isfinite(best) & (abs(best) > _LARGE_LOGIT)
        return x - np.where(large, best, 0) if large.any() else x
    # Unsigned numbers hold the difference between any two integers.
    gaps: Array = np.subtract(best, x, dtype=np.uint64, casting="unsafe")
    return 0.0 - gaps


def check_integers(name: str, x: Array) -> None:
    """For an operator that returns its input's values. Such integers may be ids."""
    if x.dtype.kind in "iu":
        value = x[changed_by(x, x.astype(np.float32))].flat[0]
        raise InvalidArgumentError(
            f"{name} holds {value}, which the float32 result cannot hold exactly; "
            f"send {name} as float64 if a rounded result will do"
        )


def rounded_boxes(name: str, boxes: Array) -> Array:
    """Refuses boxes so far from the origin that rounding would change their sides."""
    if not is_wide(boxes):
        return boxes
    rounded = boxes.astype(np.float32)
    if boxes.shape[-1] == 4:
        with np.errstate(invalid="ignore"):
            sides = abs(np.subtract(boxes[..., 2:], boxes[..., :2], dtype=np.float64))
            error = np.fmax.reduce(abs(boxes - rounded), None, initial=0)
        longest = np.fmax.reduce(sides, None, initial=0)
        if 0 < longest < 1000 * error:
            raise InvalidArgumentError(
                f"{name} has sides of at most {longest:.3g}, and rounding to float32 moves its "
                f"corners by up to {error:.3g}; move the boxes nearer to the origin"
            )
    return rounded


def _centered_float32(x: Array, groups: Groups) -> Array:
    return centered(x, groups).astype(np.float32)


def _largest(x: Array, groups: Groups) -> Array:
    """Passes over NaN, and broadcasts against `x`."""
    if isinstance(groups, np.ndarray):
        lengths = np.diff(groups)
        filled = lengths > 0
        return np.fmax.reduceat(x, groups[:-1][filled]).repeat(lengths[filled], axis=0)
    best: Array = np.fmax.reduce(x, groups, keepdims=True)
    return best


def _ordered(scores: Array, threshold: float) -> Array:
    """Rounds the scores, and moves apart those above `threshold` that would tie, or tie with it."""
    rounded, chosen = scores.astype(np.float32), scores > np.float64(threshold)
    values, places = np.unique(scores[chosen], return_inverse=True)
    steps = np.arange(len(values))
    # Less its step, a position never falls if and only if the positions all differ.
    slack = np.minimum.accumulate((_positions(values) - steps)[::-1])[::-1]
    lowest, highest = _positions(np.array([threshold, np.inf]))
    positions = np.minimum(np.maximum(slack, lowest + 1) + steps, highest)
    apart = np.where(positions < 0, _SIGN - positions, positions).astype(np.uint32).view(np.float32)
    if not (close := np.isclose(apart, values, rtol=1e-4, atol=1e-30)).all():
        raise InvalidArgumentError(
            f"Scores has more values near {values[~close][0]} than float32 can keep in order; "
            "send it as float32 if they may tie"
        )
    rounded[chosen] = apart[places]
    return rounded


def _positions(values: Array) -> Array:
    """Numbers the float32 values in order, so that neighbours differ by 1."""
    bits = values.astype(np.float32).view(np.uint32).astype(np.int64)
    return np.where(bits >= _SIGN, _SIGN - bits, bits)
