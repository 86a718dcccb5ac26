"""Seeded calls to operators. Some come with an answer that no kernel had a part in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor

Results = Mapping[str, Tensor]

# Instruction sets may round differently; a wrong lane or tail is far outside this.
_RELATIVE_ERROR = 1e-4
_ERROR_NEAR_ZERO = 1e-6  # As a share of the largest value.


@dataclass(frozen=True, slots=True)
class Case:
    target: str
    inputs: Mapping[str, Any]
    attrs: Mapping[str, object] = field(default_factory=dict)
    answer: Results | None = None


def difference(actual: Results, expected: Results) -> str | None:
    """The first way in which `actual` is wrong, if there is one."""
    for slot, wanted in expected.items():
        if slot not in actual:
            return f"{slot} is missing"
        got, want = actual[slot].data, wanted.data
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{slot} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        lod = actual[slot].lod
        if len(lod) != len(wanted.lod) or not all(map(np.array_equal, lod, wanted.lod)):
            return f"{slot} has the wrong LoD"
        if not np.array_equal(got, want) and (wrong := ~_agree(got, want)).any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            return f"{slot}{[int(index) for index in at]} = {got[at]!s}, not {want[at]!s}"
    return None


def _agree(got: Array, want: Array) -> Array:
    if want.dtype.kind != "f":
        return np.asarray(got == want)
    floor = _ERROR_NEAR_ZERO * np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.asarray(np.isclose(got, want, _RELATIVE_ERROR, floor, equal_nan=True))


def logits(*shape: int) -> Array:
    return 3 * np.random.default_rng(0).standard_normal(shape, np.float32)


def softmax(*shape: int, axis: int = -1) -> Case:
    x = logits(*shape)
    return Case("softmax", {"X": x}, {"axis": axis}, {"Out": Tensor(_softmax(x, axis))})


def sequence_softmax(count: int, longest: int) -> Case:
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(1, longest + 1, count)])
    x = logits(offsets[-1])
    out = np.concatenate([_softmax(x[start:end], 0) for start, end in pairwise(offsets)])
    return Case(
        "sequence_softmax", {"X": Tensor(x, [offsets])}, {}, {"Out": Tensor(out, [offsets])}
    )


def centre_crop(shape: list[int], window: list[int]) -> Case:
    x = logits(*shape)
    starts = [(size - extent) // 2 for size, extent in zip(shape, window, strict=True)]
    out = x[tuple(slice(at, at + extent) for at, extent in zip(starts, window, strict=True))]
    return Case("crop", {"X": x}, {"offsets": starts, "shape": window}, {"Out": Tensor(out)})


def detections(classes: int, boxes: int, objects: int) -> Case:
    """As a detector gives them: boxes crowd around objects, and most scores are near zero."""
    random = np.random.default_rng(0)
    owner = random.integers(objects, size=boxes)
    centres = random.uniform(0.2, 0.8, (objects, 2))[owner]
    halves = random.uniform(0.03, 0.2, (objects, 2))[owner]
    jitter = random.normal(0, 0.2, (boxes, 4))
    corners = np.hstack([centres - halves, centres + halves]) + jitter * np.tile(halves, 2)
    scores = np.exp(random.normal(-7, 1.3, (classes, boxes))).clip(max=0.3)
    fit = 0.95 * np.exp(-20 * np.square(jitter).sum(axis=1))
    scores[random.integers(classes, size=objects)[owner], np.arange(boxes)] = fit
    return Case(
        "matrix_nms",
        {"BBoxes": corners[None].astype(np.float32), "Scores": scores[None].astype(np.float32)},
        {"score_threshold": 0.01, "nms_top_k": 1000, "keep_top_k": 100, "background_label": -1},
    )


def box_pairs(count: int) -> Case:
    """Pairs that lie apart. A box covers a quarter of its better twin, and keeps 3/4 of a score."""
    best = np.arange(count)[:, None] * np.array([2, 0, 2, 0]) + [0, 0, 1, 1]
    boxes = np.vstack([best, best * [1, 1, 1, 0.25]]).astype(np.float32)
    scores = np.linspace(0.9, 0.2, 2 * count, dtype=np.float32)
    decayed = scores * np.repeat([1, 0.75], count)
    out = np.column_stack([np.zeros(2 * count), decayed, boxes]).astype(np.float32)
    return Case(
        "matrix_nms",
        {"BBoxes": boxes[None], "Scores": scores[None, None]},
        {"score_threshold": 0.1, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1},
        {"Out": Tensor(out, [[0, 2 * count]])},
    )


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x.astype(np.float64))
    return np.asarray(powers / powers.sum(axis, keepdims=True), np.float32)
