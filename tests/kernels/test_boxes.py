"""The operators that decode and map boxes, and the elementary functions beneath them."""

import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support import heads
from support.memory import guarded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_every_isa = pytest.mark.usefixtures("every_isa")

DECODE = {"code_type": "decode_center_size"}
# (images, classes, input_size): empty, tiny, with ragged tiles, and in several parallel parts.
HEADS = [(0, 2, [8, 8]), (1, 1, [1, 1]), (3, 3, [20, 50]), (2, 16, [32, 64]), (2, 37, [150, 210])]


def normal(*shape, spoiled=False):
    rng = np.random.default_rng(sum(shape))
    x = rng.standard_normal(shape, np.float32)
    if spoiled:
        chosen = rng.random(shape) < 0.03
        x[chosen] = rng.choice([np.nan, np.inf, -np.inf, 0], chosen.sum())
    return x


def wide(x):
    return x.astype(np.float64)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def assert_close(out, wanted):
    for tensor, want in zip(out.values(), wanted, strict=True):
        assert tensor.data.shape == want.shape
        # A corner can be the small difference of large numbers.
        atol = 1e-7 if tensor is out.get("Scores") else 1e-4
        np.testing.assert_allclose(tensor.data, want, rtol=1e-5, atol=atol)


@on_every_isa
def test_sigmoid_over_its_whole_range():
    x = np.float32([*np.linspace(-110, 110, 70_001), np.inf, -np.inf, np.nan, 3e38, -3e38])
    for part in (x, x[:0], x[-3:], x[35_000:35_077], x[40_000].reshape(())):
        out = run("sigmoid", {"X": guarded(np.asarray(part))})["Out"].data
        assert out.shape == part.shape
        np.testing.assert_allclose(out, heads.sigmoid(wide(part)), rtol=8e-7, atol=1.2e-38)


def test_sigmoid_keeps_the_lod():
    out = run("sigmoid", {"X": Tensor(zeros(3, 2), [[0, 0, 3]])})["Out"]
    assert out.lod[0].tolist() == [0, 0, 3]


@on_every_isa
def test_exp_and_log_over_their_whole_ranges():
    prior = np.float32([[-0.5, -0.5, 0.5, 0.5]])
    offsets = zeros(1, 5001, 4)
    offsets[0, :, 2] = np.linspace(-86, 87.6, 5001)
    out = run("box_coder", {"PriorBox": prior, "TargetBox": offsets}, DECODE | {"axis": 1})
    want = np.exp(wide(offsets[0, :, 2])) / 2
    np.testing.assert_allclose(out["OutputBox"].data[0, :, 2], want, rtol=7e-7)

    widths = [*np.geomspace(1e-45, 3e38, 5000), *np.linspace(0.5, 2, 5000), 0, np.inf, np.nan]
    boxes = zeros(len(widths), 4)
    boxes[:, 2] = widths
    out = run("box_coder", {"PriorBox": prior, "TargetBox": boxes})
    want = np.log(wide(boxes[:, 2]))
    np.testing.assert_allclose(out["OutputBox"].data[:, 0, 2], want, rtol=4e-7)


@on_every_isa
def test_fastestdet_scores_over_their_whole_range():
    probabilities = [*np.geomspace(2e-38, 3e38, 20000), 0, -0.0, 1e-42, -1e-42, -1, np.inf, np.nan]
    x = np.ones((1, 6, 1, len(probabilities)), np.float32)
    x[0, 5, 0] = probabilities
    out = run("decode_grid_boxes", {"X": x}, {"style": "fastestdet", "input_size": [8, 8]})
    np.testing.assert_allclose(out["Scores"].data[0], wide(x[0, 5]) ** 0.4, rtol=7e-7, atol=1e-15)


@on_every_isa
@pytest.mark.parametrize(("images", "classes", "size"), HEADS)
class TestDecoders:
    def test_center(self, images, classes, size):
        x = normal(images, size[0] * size[1] // 37, 5 + classes, spoiled=True)
        out = run("decode_center_boxes", {"X": guarded(x)}, {"style": "yolov5"})
        assert_close(out, heads.yolov5(wide(x)))
        x = heads.swapped(x[..., 1:])
        out = run("decode_center_boxes", {"X": guarded(x)}, {"style": "yolov8"})
        assert_close(out, heads.yolov8(wide(x)))

    def test_yolox(self, images, classes, size):
        cells, steps = heads.grids(size, [8, 16, 32])
        x = normal(images, len(cells), 5 + classes, spoiled=True)
        out = run("decode_grid_boxes", {"X": guarded(x)}, {"style": "yolox", "input_size": size})
        assert_close(out, heads.yolox(wide(x), cells, steps))

    def test_fastestdet(self, images, classes, size):
        x = normal(images, 5 + classes, size[0] // 7, size[1] // 6, spoiled=True)
        x[x == -np.inf] = -1
        attrs = {"style": "fastestdet", "input_size": size}
        out = run("decode_grid_boxes", {"X": guarded(x)}, attrs)
        assert_close(out, heads.fastestdet(wide(x), size))

    def test_distances(self, images, classes, size):
        strides, bins = [8, 16, 64], {1: 1, 3: 64, 16: 17}.get(classes, 8)
        cells, steps = heads.grids(size, strides)
        scores = normal(images, len(cells), classes, spoiled=True)
        logits = 5 * normal(images, len(cells), 4 * bins, spoiled=bins < 64)
        want = heads.distances(wide(scores), wide(logits), cells, steps, 0.25)
        attrs = {"strides": strides, "input_size": size, "cell_offset": 0.25}
        for cuts in ([], np.flatnonzero(np.diff(steps[:, 0])) + 1):
            inputs = {
                name: [guarded(part) for part in np.split(x, cuts, 1)]
                for name, x in (("Scores", scores), ("Distances", logits))
            }
            assert_close(run("decode_distance_boxes", inputs, attrs), want)

    @pytest.mark.parametrize(("factor", "threshold"), [(None, 0.8), (0.3, 0.3), (1.0, 0.0)])
    def test_yolo_box(self, images, classes, size, factor, threshold):
        height, width, aware = size[0] // 9, size[1] // 8, factor is not None
        x = normal(images, 2 * (5 + classes + aware), height, width, spoiled=True)
        sizes = np.int32([[48, 64], [100, 30], [1, 1]])[:images]
        attrs = {"anchors": [10, 13, 33, 23], "class_num": classes, "conf_thresh": threshold}
        attrs |= {"scale_x_y": 1.25, "iou_aware": aware, "iou_aware_factor": factor or 0}
        out = run("yolo_box", {"X": guarded(x), "ImgSize": guarded(sizes)}, attrs)

        cells = height * width
        rows = wide(x[:, 2 * aware :]).reshape(images, 2, 5 + classes, cells).swapaxes(2, 3)
        confidence = heads.sigmoid(rows[..., 4:5])
        if aware:
            iou = heads.sigmoid(wide(x[:, :2])).reshape(confidence.shape)
            confidence = confidence ** (1 - factor) * iou**factor
        image = sizes[:, None, None, ::-1]
        step = image / [width, height]
        center = heads.grid(height, width, float) + 1.25 * heads.sigmoid(rows[..., :2]) - 0.125
        extent = np.exp(rows[..., 2:4]) * [[[10, 13]], [[33, 23]]] / 32
        boxes = heads.corners(center * step, extent * step)
        boxes = np.concatenate([boxes[..., :2].clip(0), boxes[..., 2:].clip(None, image - 1)], -1)
        want = [
            np.where(confidence < threshold, 0, part).reshape(images, 2 * cells, part.shape[-1])
            for part in (boxes, confidence * heads.sigmoid(rows[..., 5:]))
        ]
        assert_close(out, want)


@on_every_isa
def test_real_picodet_logits_give_the_models_boxes(workloads):
    with np.load(workloads / "detect_picodet_layout.npz") as real:
        boxes, scores, logits = real["BBoxes"][:1], real["Scores"][:1], real["BoxLogits"]
    inputs = {"Scores": heads.swapped(scores), "Distances": logits.reshape(1, -1, 32)}
    attrs = {"strides": [8, 16, 32, 64], "input_size": [800, 608]}
    assert_close(run("decode_distance_boxes", inputs, attrs), (boxes, scores))


@on_every_isa
@pytest.mark.parametrize(("rows", "count"), [(0, 3), (3, 0), (1, 1), (5, 16), (35, 3), (70, 131)])
def test_box_coder_both_ways(rows, count):
    priors, boxes = (
        heads.corners(normal(size, 2), 1 + np.abs(normal(2, size).T)) for size in (count, rows)
    )
    variance = 0.5 + np.abs(normal(count, 4))
    inputs = {"PriorBox": guarded(priors), "PriorBoxVar": guarded(variance)}
    out = run("box_coder", inputs | {"TargetBox": guarded(boxes)})
    size, pairs = wide(priors[:, 2:] - priors[:, :2]), wide(boxes[:, None])
    shift = (pairs[..., :2] + pairs[..., 2:] - priors[:, :2] - priors[:, 2:]) / 2 / size
    growth = np.log((pairs[..., 2:] - pairs[..., :2]) / size)
    assert_close(out, [np.concatenate([shift, growth], -1) / variance])

    offsets, want = out["OutputBox"].data, pairs.repeat(count, 1)
    for axis in (0, 1):
        given_offsets = {"TargetBox": guarded(offsets.swapaxes(0, axis))}
        out = run("box_coder", inputs | given_offsets, DECODE | {"axis": axis})
        assert_close(out, [want.swapaxes(0, axis)])


@on_every_isa
@given(st.lists(st.integers(0, 3), max_size=4), st.sampled_from([4, 6]), st.booleans())
@example([0, 9000, 0, 9000, 0], 6, True)
def test_map_boxes(lengths, columns, clip):
    x = 50 * normal(sum(lengths), columns, spoiled=True)
    transform = (1 + np.abs(normal(len(lengths), 6))) * np.float32([0.5, 0.5, 5, -5, 40, 30])
    lod = [[0, len(lengths)], np.cumsum([0, *lengths])]
    inputs = {"X": Tensor(guarded(x), lod), "Transform": guarded(transform)}
    out = run("map_boxes", inputs, {"clip": clip})
    assert_close(out, [heads.map_boxes(wide(x), wide(transform), np.int64(lengths), clip)])
    assert [level.tolist() for level in out["Out"].lod] == [list(level) for level in lod]


def test_one_image_needs_no_lod():
    inputs = {"X": [[10.0, 10, 60, 90]], "Transform": [[0.5, 0.5, 0, 20, 200, 120]]}
    assert run("map_boxes", inputs)["Out"].data.tolist() == [[20, 0, 120, 120]]


@pytest.mark.parametrize(
    ("op", "shape", "attrs"),
    [
        ("decode_center_boxes", (2**50, 0, 6), {"style": "yolov5"}),
        ("decode_center_boxes", (2**50, 6, 0), {"style": "yolov8"}),
        ("decode_center_boxes", (0, 1, 2**58), {"style": "yolov5"}),
        ("decode_grid_boxes", (2**25, 6, 2**25, 0), {"style": "fastestdet", "input_size": [1, 1]}),
    ],
)
def test_an_empty_input_may_claim_any_size(op, shape, attrs):
    assert run(op, {"X": zeros(*shape)}, attrs)["Scores"].data.size == 0


def test_encoding_cannot_ask_for_gigabytes():
    with pytest.raises(TooLargeError):
        run("box_coder", {"PriorBox": zeros(10**5, 4), "TargetBox": zeros(10**5, 4)})


VALID = {
    "decode_center_boxes": {"X": zeros(1, 1, 6), "style": "yolov5"},
    "decode_grid_boxes": {"X": zeros(1, 3, 6), "style": "yolox", "input_size": [8, 8]},
    "decode_distance_boxes": {
        "Scores": zeros(1, 2, 3),
        "Distances": zeros(1, 2, 8),
        "strides": [8, 16],
        "input_size": [8, 8],
    },
    "map_boxes": {"X": zeros(2, 4), "Transform": zeros(1, 6)},
    "yolo_box": {"X": zeros(1, 6, 2, 2), "ImgSize": np.int32([[4, 4]]), "anchors": [1, 1]},
    "box_coder": {"PriorBox": zeros(2, 4), "TargetBox": zeros(3, 4)},
}


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("decode_center_boxes", {"X": zeros(1, 9, 5)}, "needs [N, M, 5 + C]"),
        ("decode_center_boxes", {"style": "yolov8"}, "needs [N, 4 + C, M]"),
        ("decode_grid_boxes", {"style": "fastestdet"}, "needs [N, 5 + C, H, W]"),
        ("decode_grid_boxes", {"input_size": [9, 8]}, "dimension 1 must be 4"),
        ("decode_grid_boxes", {"input_size": [8]}, "input_size has length 1"),
        ("decode_grid_boxes", {"strides": []}, "strides has length 0"),
        ("decode_grid_boxes", {"strides": [0]}, "strides[0] = 0"),
        ("decode_distance_boxes", {"Scores": [zeros(1, 1, 3)] * 2}, "2 tensors and Distances 1"),
        ("decode_distance_boxes", {"Distances": zeros(1, 2, 6)}, "4 * bins"),
        ("decode_distance_boxes", {"Distances": zeros(1, 2, 260)}, "1 to 64 bins"),
        ("decode_distance_boxes", {"Distances": zeros(2, 2, 8)}, "must be [1, 2, 8]"),
        ("decode_distance_boxes", {"strides": [8]}, "must be [1, 1, 3]"),
        ("map_boxes", {"X": zeros(2, 5)}, "[K, 4] or [K, 6]"),
        ("map_boxes", {"Transform": zeros(2, 6)}, "X has no LoD"),
        ("map_boxes", {"X": Tensor(zeros(2, 4), [[0, 1, 2]])}, "must be [2, 6]"),
        ("yolo_box", {"anchors": [1, 2, 3]}, "(width, height) pairs"),
        ("yolo_box", {"iou_aware": True}, "dimension 1 must be 7"),
        ("yolo_box", {"ImgSize": np.int32([[4, 4, 4]])}, "must be [1, 2]"),
        ("yolo_box", {"ImgSize": np.int32([[4, 0]])}, "ImgSize holds 0"),
        ("box_coder", {"PriorBox": zeros(2, 3)}, "must be [M, 4]"),
        ("box_coder", {"PriorBoxVar": zeros(1, 4)}, "that of PriorBox"),
        ("box_coder", {"PriorBoxVar": zeros(2, 4), "variance": [1] * 4}, "must be empty"),
        ("box_coder", {"variance": [1]}, "4 values or none"),
        ("box_coder", {"TargetBox": zeros(3, 2, 4)}, "must be [N, 4]"),
        ("box_coder", DECODE, "must be [N, 2, 4]"),
        ("box_coder", DECODE | {"TargetBox": zeros(3, 2, 4), "axis": 1}, "must be [2, N, 4]"),
    ],
)
def test_bad_input_is_explained(op, change, message):
    arguments = VALID[op] | change
    inputs = {name: arguments.pop(name) for name in list(arguments) if name[0].isupper()}
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        run(op, inputs, arguments)
