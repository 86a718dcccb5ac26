"""LoD: levels of offsets that group a tensor's rows into nested sequences."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

Offsets: TypeAlias = NDArray[np.int64]
Lod: TypeAlias = tuple[Offsets, ...]


def checked_lod(levels: Iterable[ArrayLike], shape: tuple[int, ...]) -> Lod:
    """Copies `levels`, then checks the copies, so that no later write can mislead a kernel."""
    lod = tuple(_as_levels(levels, "LoD"))
    if lod and not shape:
        raise InvalidArgumentError("a scalar has no rows, so it cannot have a LoD")
    for depth in reversed(range(len(lod))):
        if depth == len(lod) - 1:
            _check_level(lod[depth], depth, shape[0], "the number of rows")
        else:
            count = len(lod[depth + 1]) - 1
            _check_level(lod[depth], depth, count, f"the number of sequences in level {depth + 1}")
        lod[depth].setflags(write=False)
    return lod


def offsets_of(lengths: ArrayLike) -> Offsets:
    """The read-only running sum of `lengths`, from 0."""
    lengths = np.asarray(lengths)
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.add.accumulate(lengths.reshape(-1), dtype=np.int64, out=offsets[1:])
    offsets.setflags(write=False)
    return offsets


def lod_from_lengths(lengths: Iterable[ArrayLike]) -> Lod:
    """The offsets of one level of lengths, or of a list of levels."""
    items = _as_list(lengths, "lengths")
    is_flat = not items or np.isscalar(items[0])
    levels = _as_levels([items] if is_flat else items, "lengths")
    for level in levels:
        if level.size and level.min() < 0:
            raise InvalidArgumentError(f"lengths hold {level.min()}; none may be negative")
    return tuple(offsets_of(level) for level in levels)


def _as_list(items: Iterable[ArrayLike], what: str) -> list[Any]:
    try:
        return list(items)
    except TypeError:
        raise InvalidArgumentError(f"{what} must be a list, not {shown(items)}") from None


def _as_levels(levels: Iterable[ArrayLike], what: str) -> list[Offsets]:
    arrays = []
    for depth, level in enumerate(_as_list(levels, what)):
        if type(level) is not np.ndarray and np.isscalar(level):
            raise InvalidArgumentError(
                f"{what} is a list of levels, not of numbers: write [[0, 3, 5]], not [0, 3, 5]"
            )
        try:
            array = np.asarray(level)
        except ValueError:
            array = np.asarray(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InvalidArgumentError(
                f"{what} level {depth} must be a flat list of integers, not {shown(level)}"
            )
        arrays.append(array.astype(np.int64) if array.size else np.empty(0, np.int64))
    return arrays


def _check_level(offsets: Offsets, depth: int, end: int, end_meaning: str) -> None:
    falls = offsets[1:] < offsets[:-1]
    if offsets.size == 0:
        problem = "is empty, but must start at 0"
    elif offsets[0] != 0:
        problem = f"starts at {offsets[0]}, but must start at 0"
    elif falls.size and falls[at := falls.argmax()]:  # This takes a fraction of the time of `any`.
        problem = f"falls from {offsets[at]} to {offsets[at + 1]}, but must never decrease"
    elif offsets[-1] != end:
        problem = f"ends at {offsets[-1]}, but must end at {end_meaning} ({end})"
    else:
        return
    if offsets.size and offsets.min() >= 0 and offsets.sum() == end:
        suggestion = shown(offsets_of(offsets[:8]).tolist())
        problem += f"; these look like lengths, and a LoD holds offsets: {suggestion}"
    raise InvalidArgumentError(f"LoD level {depth} {problem}")
