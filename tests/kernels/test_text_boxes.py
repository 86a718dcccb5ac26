import itertools

import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_kernels.limits import Limits
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import as_tensors
from support.memory import guarded

PLAIN = {"dilate": False, "expansion": 0.0, "tall_ratio": 0.0}


def boxes(x, transform=None, **attrs):
    inputs = {"X": guarded(np.asarray(x, np.float32).reshape(-1, 1, *x.shape[-2:]))}
    return run("text_boxes", inputs | ({"Transform": transform} if transform else {}), attrs)


def components(mask):
    left = {(x, y) for y, x in np.argwhere(mask).tolist()}
    while left:
        found = [left.pop()]
        for x, y in found:
            near = left.intersection(itertools.product((x - 1, x, x + 1), (y - 1, y, y + 1)))
            left -= near
            found += near
        yield np.array(found)


def smallest_rectangles(points, x):
    """The shorter side and the score of each rectangle of least area: several may tie."""
    axes = (points[:, None] - points[None]).reshape(-1, 2)
    axes = np.unique(np.vstack([[1, 0], axes[axes[:, 0] > 0]]), axis=0)
    frames = np.stack([axes, axes[:, ::-1] * [-1, 1]], axis=2)
    low, high = (points @ frames).min(axis=1), (points @ frames).max(axis=1)
    sides = (high - low) / np.hypot(*axes.T)[:, None]
    pixels = np.moveaxis(np.indices(x.shape)[::-1], 0, -1)
    for at in np.flatnonzero(sides.prod(axis=1) <= sides.prod(axis=1).min() + 1e-9):
        inside = ((pixels @ frames[at] >= low[at]) & (pixels @ frames[at] <= high[at])).all(axis=2)
        yield sides[at].min(), x[inside].astype(float).mean()


@pytest.mark.parametrize("dilate", [False, True])
@pytest.mark.parametrize("width", [9, 63, 64, 65, 131])
def test_scores_are_those_of_the_smallest_rectangles(every_isa, width, dilate):
    x = np.random.default_rng(width).random((12, width), np.float32)
    threshold = 0.9375 if dilate else 0.75
    mask = x > threshold
    if dilate:
        mask[1:] |= mask[:-1].copy()
        mask[:, 1:] |= mask[:, :-1].copy()
    # The source and the expansion are so large that no box is too small in the source.
    rules = {"threshold": threshold, "dilate": dilate, "min_side": 1, "min_score": 0.0}
    scores = boxes(x, [[0.01, 0.01, -50, -50, 1e5, 1e5]], expansion=8.0, **rules)[
        "Scores"
    ].data.tolist()
    assert scores
    assert scores == sorted(scores, reverse=True)
    for points in components(mask):
        ties = list(smallest_rectangles(points, x))
        hits = [s for s in scores for side, t in ties if side >= 1 and abs(s - t) < 1e-6]
        assert hits or min(side for side, _ in ties) < 1
        if hits:
            scores.remove(hits[0])
    assert not scores


@pytest.mark.parametrize("degrees", [0, 15, -30, 44, 70, 90])
def test_a_bar_gives_its_expanded_corners(every_isa, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    y, x = np.indices((140, 150)) - 70
    bar = (abs(x * cos + y * sin) <= 40.01) & (abs(y * cos - x * sin) <= 8.01)
    out = boxes(0.75 * bar, dilate=False)
    half = np.array([40, 8]) + 1.6 * 80 * 16 / (2 * 96)
    corners = half * [[-1, -1], [1, -1], [1, 1], [-1, 1]] @ [[cos, sin], [-sin, cos]] + 70
    np.testing.assert_allclose(out["Corners"].data, [corners], atol=1.6)
    np.testing.assert_allclose(out["Scores"].data, [0.75], atol=0.02)


def test_boxes_are_filtered_mapped_and_kept_with_their_images():
    x = np.zeros((3, 20, 40))
    x[0, 1:5, 1:11], x[0, 8:14, 30:], x[0, 16:19, :9], x[0, 8:14, 2:9] = 0.625, 1, 1, 0.375
    x[2, 2:9, 2:9] = x[2, 10:17, 20:27] = 1
    x[2, 12, 22] = np.nan
    transform = [[0.5, 0.25, 1, 0, 70, 80], [1, 1, 0, 0, 40, 20], [1, 1, 0, 0, 40, 20]]
    out = boxes(x, transform, **PLAIN)
    assert out["Corners"].lod[0].tolist() == out["Scores"].lod[0].tolist() == [0, 2, 2, 3]
    assert out["Scores"].data.tolist() == [1, 0.625, 1]
    assert out["Corners"].data[:2, ::2].tolist() == [[[58, 32], [69, 52]], [[0, 4], [18, 16]]]
    assert boxes(x, transform, **PLAIN, keep_top_k=1)["Scores"].data.tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(0, 1, 9, 9), (2, 1, 0, 9), (2, 1, 1, 1)])
def test_no_room_gives_no_boxes(shape):
    out = run("text_boxes", {"X": np.ones(shape, np.float32)})["Corners"]
    assert (out.data.shape, out.lod[0].tolist()) == ((0, 4, 2), [0] * (shape[0] + 1))


def test_other_shapes_are_refused():
    with pytest.raises(InvalidArgumentError, match=r"must be \[N, 1, H, W\]"):
        run("text_boxes", {"X": np.ones((1, 2, 4, 4))})
    with pytest.raises(InvalidArgumentError, match=r"must be \[2, 6\]"):
        boxes(np.ones((2, 4, 4)), [[1.0] * 6])


def test_the_work_of_scoring_nested_rings_is_limited():
    rings = abs(np.indices((256, 256)) - 128).max(axis=0) % 4 == 0

    def call(x):
        inputs = as_tensors({"X": x[None, None].astype(np.float32)})
        return OPERATORS["text_boxes"].plan(inputs, {}, Limits(max_work=400_000)).run_here()

    call(np.ones_like(rings))
    with pytest.raises(TooLargeError, match="work"):
        call(rings)
