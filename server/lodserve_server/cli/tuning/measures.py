"""How far two arrays agree, from 0 to 1. The first is always the reference."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from lodserve_proto.dtypes import Array

# The least agreement that passes, by measure. One wrong character in 20 would be a poor reader.
LEAST = {
    "boxes": 0.95,
    "masks": 0.95,
    "top class": 0.95,
    "scores": 0.95,
    "values": 0.95,
    "cosine": 0.98,
    "characters": 0.99,
    "exact": 0.99,
}
SCORE_MARGIN = 0.05  # A box this close to the threshold may come and go.
_LEAST_IOU, _FULL_IOU = 0.5, 0.85
_ROWS_FOR_A_MEAN = 8
_MOST_FIELDS = 16  # Wider rows are vectors of like values.
_LEAST_SPREAD = 0.05  # As a share of the values' size.


class Matching(NamedTuple):
    pairs: list[tuple[int, int]]
    credit: float
    total: int  # The pairs, and the boxes that have no partner but should.


def match_boxes(wanted: Array, found: Array, threshold: float) -> Matching:
    """Pairs one image's rows of class, score and corners, the largest overlap first."""
    a, b = wanted[:, None, 2:], found[None, :, 2:]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    overlap = np.where((a == b).all(-1), 1, shared / np.maximum(union, 1e-30))
    overlap = np.nan_to_num(overlap) * (wanted[:, None, 0] == found[None, :, 0])
    pairs, credit = [], 0.0
    while overlap.size and (best := overlap.max()) >= _LEAST_IOU:
        row, other = map(int, np.unravel_index(overlap.argmax(), overlap.shape))
        pairs.append((row, other))
        drift = np.nan_to_num(abs(wanted[row, 1] - found[other, 1]), nan=1) - SCORE_MARGIN
        credit += float(min(best / _FULL_IOU, 1) * (1 - np.clip(drift, 0, 1)))
        overlap[row], overlap[:, other] = 0, 0
    alone = [
        np.delete(boxes[:, 1], [pair[side] for pair in pairs])
        for side, boxes in enumerate([wanted, found])
    ]
    clear = np.count_nonzero(~(np.concatenate(alone) < threshold + SCORE_MARGIN))
    return Matching(pairs, credit, len(pairs) + int(clear))


def mask(wanted: Array, found: Array) -> float:
    """Compares two masks, as runs of y, x_start and x_end. As for boxes, a high IoU is enough."""
    runs = np.concatenate([wanted, found]).astype(np.int64)
    starts, ends = np.sort((runs[:, :1] << 32) + runs[:, 1:], axis=0).T
    # The runs of one mask never overlap, so any overlap is between the two masks.
    shared = (ends[:-1] - starts[1:]).clip(0).sum()
    union = (ends - starts).sum() - shared
    return min(float(shared / union) / _FULL_IOU, 1) if union else 1.0


def top_class(classes: Array, scores: Array, found: Array) -> float:
    """Each row's best class earns its probability in the reference, relative to the best one's."""
    gaps = abs(scores - scores[:, :1])
    shares = np.exp(-gaps)
    if are_probabilities(scores):
        shares = 1 - gaps / np.maximum(scores.max(1, keepdims=True), 1e-30)
    return float(np.nan_to_num(shares * (classes == found[:, None])).max(1).mean())


def scores(wanted: Array, found: Array) -> float:
    """The mean of each row's largest error, relative to the scores' size if that is above 1."""
    errors = abs(wanted - found).max(1) / np.maximum(abs(wanted).max(1), 1)
    return 1 - float(np.nan_to_num(errors, nan=1).clip(0, 1).mean())


def cosine(wanted: Array, found: Array) -> float:
    """Leaves out what all the vectors share, and also counts a change of length."""
    if len(wanted) >= _ROWS_FOR_A_MEAN:
        wanted, found = wanted - wanted.mean(0), found - wanted.mean(0)
    longer = np.maximum((wanted**2).sum(1), (found**2).sum(1))
    each = np.where(longer == 0, 1, (wanted * found).sum(1) / np.maximum(longer, 1e-30))
    return float(np.nan_to_num(each).clip(0, 1).mean())


def values(wanted: Array, found: Array) -> float:
    """One less the error relative to the values' spread, which shows a shift or a scale too."""
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], found[~finite], equal_nan=True):
        return 0.0
    wanted, found = np.where(finite, wanted, 0), np.where(finite, found, 0)
    # A column of scores must not hide behind columns of coordinates.
    axis = 0 if wanted.shape[1] <= _MOST_FIELDS and len(wanted) >= _ROWS_FOR_A_MEAN else None
    size = np.sqrt((wanted**2).mean(axis))
    spread = np.maximum(wanted.std(axis), _LEAST_SPREAD * size)
    if are_probabilities(wanted) or wanted.size < _ROWS_FOR_A_MEAN:
        spread = size
    error = np.sqrt(((wanted - found) ** 2).mean(axis)) / np.maximum(spread, 1e-30)
    return 1 - float(np.nan_to_num(error, nan=1).clip(0, 1).max())


def characters(wanted: Sequence[str], found: Sequence[str]) -> float:
    wrong = 0
    for text, other in zip(wanted, found, strict=True):
        edits = SequenceMatcher(None, text, other, autojunk=False).get_opcodes()
        wrong += sum(max(j - i, n - m) for kind, i, j, m, n in edits if kind != "equal")
    return max(1 - wrong / max(sum(map(len, wanted)), 1), 0)


def are_probabilities(array: Array) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())
