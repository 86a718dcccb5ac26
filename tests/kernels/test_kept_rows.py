"""The operators that work on the rows which NMS kept, and the decoding that goes with them."""

import re
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError
from support.memory import guarded

on_every_isa = pytest.mark.usefixtures("every_isa")
same = np.testing.assert_array_equal


def uniform(*shape):
    return np.random.default_rng(sum(shape)).random(shape, np.float32)


def offsets_of(tensor):
    return [level.tolist() for level in tensor.lod]


@on_every_isa
@pytest.mark.parametrize("style", ["yolov5", "yolov8"])
def test_extra_channels_and_the_best_class(style):
    for cells, classes in [(0, 2), (1, 1), (19, 3), (1100, 40)]:
        first = 5 if style == "yolov5" else 4
        x = np.round(uniform(2, first + classes + 3, cells) * 8) / 8  # Rounding makes ties.
        x[:, first, ::5] = np.nan
        scores = x[:, first:-3] * (x[:, 4:5] if style == "yolov5" else 1)
        inputs = {"X": guarded(x.transpose(0, 2, 1).copy() if style == "yolov5" else x)}
        attrs = {"style": style, "extra": 3}
        same(run("decode_center_boxes", inputs, attrs)["Scores"].data, scores)
        best = np.nan_to_num(scores, nan=-1).argmax(1)[:, None] == np.arange(classes)[:, None]
        out = run("decode_center_boxes", inputs, attrs | {"best_class": True})
        same(out["Scores"].data, np.where(best, np.nan_to_num(scores), 0))
        same(out["BBoxes"].data[..., 0], x[:, 0] - x[:, 2] / 2)


def greedy_nms(head, classes, threshold, most):
    """Each kept cell, with its class, score and corners."""
    head = head.astype(np.float64)
    scores = np.nan_to_num(head[4 : 4 + classes], nan=-1)
    corners = np.concatenate([head[:2] - head[2:4] / 2, head[:2] + head[2:4] / 2])
    rows, kept = np.vstack([scores.argmax(0), scores.max(0), corners]).T, []
    for cell in sorted(np.flatnonzero(rows[:, 1] > threshold), key=lambda i: -rows[i, 1]):
        rivals = [each for each in kept if rows[each, 0] == rows[cell, 0]]
        low = np.maximum(rows[rivals, 2:4], rows[cell, 2:4])
        shared = (np.minimum(rows[rivals, 4:], rows[cell, 4:]) - low).clip(0).prod(1)
        joint = head[2:4, rivals].prod(0) + head[2:4, cell].prod() - shared
        if (shared <= 0.25 * joint).all():
            kept.append(cell)
    return kept[:most], rows[kept[:most]]


@on_every_isa
@pytest.mark.parametrize(
    ("cells", "classes", "threshold"),
    [(0, 2, 0), (1, 1, 0), (37, 3, 0.5), (2100, 1, 0.97), (2100, 5, 0.99)],
)
def test_yolo_nms(cells, classes, threshold):
    x = np.ceil(uniform(2, 4 + classes + 2, cells) * 128) / 128  # Rounding makes ties.
    x[:, 4, 3::7] = np.nan
    for most in (None, 3):
        attrs = {"score_threshold": threshold, "nms_threshold": 0.25, "extra": 2}
        out = run("yolo_nms", {"X": guarded(x)}, attrs | {"keep_top_k": most or -1})
        kept, rows = zip(*(greedy_nms(head, classes, threshold, most) for head in x), strict=True)
        same(out["Out"].data, np.concatenate(rows))
        same(out["Index"].data[:, 0], [*kept[0], *(cells + cell for cell in kept[1])])
        assert offsets_of(out["Out"]) == [[0, len(kept[0]), len(kept[0]) + len(kept[1])]]


@on_every_isa
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_gather_rows(dtype):
    rows = (uniform(2, 5, 7) * 200).astype(dtype)
    flat = rows.reshape(10, 7)
    # The calls after the second one use a cached plan, with other indices.
    for picks in ([9, 0, 0], [1, 2, 3], [4, 5, 9], [8, 8, 7], [], [3, 9, 0] * 90):
        index = Tensor(np.int32(picks).reshape(-1, 1), [[0, 0, len(picks)]])
        for axis, x in enumerate([flat, rows, rows.transpose(0, 2, 1).copy()]):
            inputs = {"X": guarded(x), "Index": index}
            same(run("gather_rows", inputs, {"axis": axis})["Out"].data, flat[picks])
            attrs = {"axis": axis, "columns": [1, 7], "shape": [-1, 2]}
            out = run("gather_rows", inputs, attrs)["Out"]
            same(out.data, flat[picks, 1:].reshape(-1, 3, 2))
            assert offsets_of(out) == [[0, 0, len(picks)]]


def test_gather_rows_takes_text():
    out = run("gather_rows", {"X": ["a", "b", "c"], "Index": [2, 2, 0]}, {"axis": 0})
    assert out["Out"].data.tolist() == ["c", "c", "a"]


@pytest.mark.parametrize("wrong", [-1, 6])
def test_a_cached_plan_still_checks_its_indices(wrong):
    x = uniform(2, 3, 4)
    for _ in range(3):
        run("gather_rows", {"X": x, "Index": np.int32([0, 5])})
    with pytest.raises(
        InvalidArgumentError, match=rf"Index\[1\] = {wrong}, but must be from 0 to 5"
    ):
        run("gather_rows", {"X": x, "Index": np.int32([0, wrong])})


@on_every_isa
@pytest.mark.parametrize(("width", "add_score"), [(2, False), (2, True), (3, False), (3, True)])
@pytest.mark.parametrize("clip", [False, True])
def test_map_points(width, add_score, clip):
    lengths, x = [2, 0, 3], uniform(5, 17, width) * 400 - 50
    x[0, 0] = np.nan
    transform = np.float32([[0.5, 0.4, 0, 20, 300, 200], [1] * 6, [2, 3, 7, 0, 90, 80]])
    t = np.repeat(transform.astype(np.float64), lengths, 0)[:, None]
    points = (x[..., :2] - t[..., 2:4]) / t[..., :2]
    scores = x[..., 2:] if width == 3 else np.ones((5, 17, int(add_score)))
    wanted = np.concatenate([points.clip(0, t[..., 4:]) if clip else points, scores], -1)
    inputs = {"X": Tensor.from_lengths(guarded(x), lengths), "Transform": transform}
    out = run("map_points", inputs, {"clip": clip, "add_score": add_score})["Out"]
    np.testing.assert_allclose(out.data, wanted, rtol=1e-6)
    assert offsets_of(out) == [[0, 2, 2, 5]]


def is_inside(zone, x, y):
    points, inside = list(zip(zone[::2], zone[1::2], strict=True)), False
    x, y = Fraction(x), Fraction(y)
    for (x0, y0), (x1, y1) in pairwise([*points, points[0]]):
        if (x1 - x0) * (y - y0) == (y1 - y0) * (x - x0):
            if min(x0, x1) <= x <= max(x0, x1) and min(y0, y1) <= y <= max(y0, y1):
                return True
        elif (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0):
            inside = not inside
    return inside


CONCAVE = [0, 0, 12, 0, 12, 12, 6, 4, 0, 12]
TANGLED = np.random.default_rng(0).integers(0, 16, 38).tolist()
FILTERS = [
    ({}, lambda *_: True),
    ({"classes": [4, 0, 3]}, lambda label, *_: label in (0, 3, 4)),
    ({"min_score": 0.5}, lambda _, score, *__: score > 0.5),
    (
        {"min_size": [2, 1], "max_size": [5, 3]},
        lambda _, __, x1, y1, x2, y2: 2 <= y2 - y1 <= 5 and 1 <= x2 - x1 <= 3,
    ),
    (
        {"zone": CONCAVE, "anchor": "bottom_center"},
        lambda _, __, x1, y1, x2, y2: is_inside(CONCAVE, (x1 + x2) / 2, y2),
    ),
    (
        {"zone": TANGLED},
        lambda _, __, x1, y1, x2, y2: is_inside(TANGLED, (x1 + x2) / 2, (y1 + y2) / 2),
    ),
]


@on_every_isa
@pytest.mark.parametrize(("attrs", "passes"), FILTERS)
def test_filter_detections(attrs, passes):
    x = np.floor(uniform(90, 6) * [6, 8, 10, 10, 7, 7]).astype(np.float32)
    x[:, 1] /= 8
    x[:, 4:] += x[:, 2:4]
    x[5, 1] = np.nan
    lod = [[0, 1, 3], [0, 80, 80, 90]]
    passing = [row[1] >= 0 and passes(*row) for row in x.tolist()]
    for most in (-1, 0, 4):
        kept = [
            sorted((i for i in range(*span) if passing[i]), key=lambda i: -x[i, 1])
            for span in pairwise(lod[1])
        ]
        kept = kept if most < 0 else [rows[:most] for rows in kept]
        order = np.int64([i for rows in kept for i in rows])
        inputs = {"X": Tensor(guarded(x), lod), "Index": np.arange(90, dtype=np.int32) * 3}
        out = run("filter_detections", inputs, attrs | {"keep_top_k": most})
        same(out["Out"].data, x[order])
        same(out["Index"].data[:, 0], order * 3)
        assert offsets_of(out["Out"]) == [lod[0], np.cumsum([0, *map(len, kept)]).tolist()]


@on_every_isa
@pytest.mark.parametrize("clip", [False, True])
def test_filter_detections_maps_its_boxes_before_it_tests_them(clip):
    x = Tensor.from_lengths(uniform(40, 6) * 30 - 5, [25, 0, 15])
    inputs = {"X": x, "Transform": np.float32([[2, 3, 1, 0, 9, 6], [1] * 6, [1, 2, 0, 4, 20, 8]])}
    mapped = run("map_boxes", inputs, {"clip": clip})["Out"]
    wanted = run("filter_detections", {"X": mapped}, {"zone": CONCAVE})
    out = run("filter_detections", inputs, {"zone": CONCAVE, "clip": clip})
    assert 0 < len(out["Out"].data) < 40
    for name in ("Out", "Index"):
        same(out[name].data, wanted[name].data)


@on_every_isa
def test_filter_detections_sorts_any_number_of_rows():
    rng = np.random.default_rng(0)
    scores = np.float32([np.inf, 3e38, 1e-45, 0, -0.0, -1e-45, -3e38, *rng.normal(size=50)])
    for count in [*range(1, 70), *range(70, 1024, 37), 1024, 1025, 3000]:
        x = np.zeros((1, count, 6), np.float32)
        x[0, :, 1] = rng.choice(scores, count)
        index = run("filter_detections", {"X": x})["Index"].data
        same(index.ravel(), np.argsort(-x[0, :, 1], kind="stable"))


def test_filter_detections_reads_padded_rows_in_any_order():
    x = np.zeros((2, 3, 7), np.float32)
    x[1, 1:] = [[1, 2, 3, 4, 0.5, 7, 9], [5, 6, 7, 8, 0.75, 2, 9]]
    out = run("filter_detections", {"X": x}, {"columns": [5, 4, 0, 1, 2, 3], "min_score": 0})
    assert out["Out"].data.tolist() == [[2, 0.75, 5, 6, 7, 8], [7, 0.5, 1, 2, 3, 4]]
    assert (out["Index"].data.tolist(), offsets_of(out["Index"])) == ([[5], [4]], [[0, 0, 2]])


GOOD = {
    "gather_rows": {"X": uniform(1, 2, 6), "Index": [0]},
    "map_points": {"X": uniform(1, 2, 3), "Transform": uniform(1, 6)},
    "filter_detections": {"X": uniform(2, 6)},
}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "problem"),
    [
        ("gather_rows", {"X": uniform(2, 6)}, {"axis": 2}, "axis = 2 needs [N, D, M]"),
        ("gather_rows", {"Index": [[0, 1]]}, {}, "must be [K, 1] or [K]"),
        ("gather_rows", {"X": uniform(1, 0, 6)}, {}, "X has none to take"),
        ("gather_rows", {}, {"columns": [2, 7]}, "within the 6 values"),
        ("gather_rows", {}, {"shape": [-1, 4]}, "each row has 6 values"),
        ("map_points", {"X": uniform(1, 2, 4)}, {}, "[K, P, 2] or [K, P, 3]"),
        ("map_points", {"Transform": uniform(2, 6)}, {}, "X has no LoD"),
        ("filter_detections", {"X": uniform(2, 4)}, {}, "at least 6 values"),
        ("filter_detections", {"Transform": uniform(2, 6)}, {}, "must be [1, 6]"),
        ("filter_detections", {"Index": [1]}, {}, "must be [2, 1]"),
        ("filter_detections", {}, {"zone": [0, 0, 5, 5]}, "3 or more points"),
        ("filter_detections", {}, {"min_size": [3]}, "must be [height, width]"),
        ("filter_detections", {}, {"columns": [0]}, "must have 6"),
    ],
)
def test_errors(op, inputs, attrs, problem):
    with pytest.raises(InvalidArgumentError, match=re.escape(problem)):
        run(op, GOOD[op] | inputs, attrs)
