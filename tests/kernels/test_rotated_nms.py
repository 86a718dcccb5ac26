import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError
from support import rotated
from support.golden import assert_all_same
from support.memory import guarded
from support.nms import first, kept

IOUS = {"polygon": rotated.polygon_ious, "probabilistic": rotated.probabilistic_ious}


def nms(boxes, scores, **attrs):
    inputs = {"X": guarded(np.float32(boxes)), "Scores": guarded(np.float32(scores))}
    return run("rotated_nms", inputs, {"score_threshold": 0.0, **attrs})


def survivors(ious, scores, attrs):
    """(class, score, box) for one image, best first."""
    found = []
    for label, raw in enumerate(scores):
        order = np.argsort(-raw, kind="stable")
        better = []
        for box in order[raw[order] > attrs["score_threshold"]]:
            stays = (ious[box, better] <= attrs["nms_threshold"]).all()
            if stays:
                found.append((-raw[box], label, box))
            if stays or attrs["method"] == "fast":
                better.append(box)
    return [(label, -score, box) for score, label, box in first(sorted(found), attrs["keep_top_k"])]


@pytest.mark.parametrize("method", ["greedy", "fast"])
@pytest.mark.parametrize("iou", IOUS)
def test_it_matches_the_reference(every_isa, iou, method):
    rng = np.random.default_rng(0)
    for count in (0, 1, 3, 5, 9, 17, 37):
        boxes, scores = rotated.scattered(rng, 2, count), rng.integers(0, 16, (2, 3, count)) / 16
        ious = [IOUS[iou](image) for image in np.float64(boxes)]
        for threshold, keep in [(0.1, -1), (0.4, 30)]:
            attrs = {"iou": iou, "method": method, "nms_threshold": threshold}
            attrs |= {"keep_top_k": keep, "score_threshold": 0.125}
            images = [survivors(*image, attrs) for image in zip(ious, scores, strict=True)]
            out = nms(boxes, scores, **attrs)
            assert kept(out) == [
                (label, score, n * count + box)
                for n, image in enumerate(images)
                for label, score, box in image
            ]
            assert [*map(len, out["Corners"].sequences())] == [*map(len, images)]
            assert out["RoisNum"].data.tolist() == [*map(len, images)]
            corners = rotated.corners(np.float64(boxes).reshape(-1, 5)[out["Index"].data[:, 0]])
            np.testing.assert_allclose(out["Corners"].data, corners, atol=2e-5)
            np.testing.assert_allclose(out["Out"].data[:, 2:], rotated.hulls(corners), atol=2e-5)


@pytest.mark.parametrize("iou", IOUS)
def test_the_iou_is_right_to_three_places(every_isa, iou):
    awkward = [
        [[5, 5, 8, 4, 0.3], [5, 5, 4, 8.5, 0.3 + np.pi / 2]],  # Edges coincide.
        [[5, 5, 8, 4, 0], [7, 5, 8, 4, 0]],
        [[5, 5, 8, 8, 0], [5, 5, 8, 7, np.pi / 4]],
        [[5, 5, 20, 20, 1], [6, 4, 3, 2, 2]],  # One lies inside the other.
        [[6, 4, 3, 2, 2], [5, 5, 20, 20, 1]],
        [[4000, 3000, 2000, 1, 0.7], [4000, 3000.5, 2000, 1, 0.7001]],
    ]
    pairs = [*np.float32(awkward), *rotated.scattered(np.random.default_rng(1), 30, 2, extent=4)]
    for pair in pairs:
        exact = IOUS[iou](np.float64(pair))[0, 1]
        for margin, count in ((-2e-4, 1), (2e-4, 2)):
            out = nms([pair], [[[0.9, 0.8]]], iou=iou, nms_threshold=exact + margin)
            assert len(kept(out)) == count, pair


def test_boxes_that_are_apart_survive_a_threshold_of_zero(every_isa):
    side_by_side = [[100 - 2.01 * i * np.sin(1), 2.01 * i * np.cos(1), 50, 2, 1] for i in range(20)]
    assert len(kept(nms([side_by_side], np.ones((1, 1, 20)), nms_threshold=0.0))) == 20


@pytest.mark.parametrize("iou", IOUS)
def test_copies_are_dropped_unless_the_threshold_is_one(every_isa, iou):
    boxes, scores = [[[5, 5, 8, 4, 0.3]] * 3], np.ones((1, 1, 3))
    assert len(kept(nms(boxes, scores, iou=iou, nms_threshold=0.99))) == 1
    assert len(kept(nms(boxes, scores, iou=iou, nms_threshold=1.0))) == 3


@pytest.mark.parametrize("iou", IOUS)
def test_a_broken_box_overlaps_nothing(every_isa, iou):
    box = np.float32([5, 5, 8, 4, 0.3])
    broken = [np.where(np.arange(5) == at, v, box) for at in range(5) for v in (np.nan, np.inf)]
    broken += [[5, 5, 0, 4, 0.3], [5, 5, -8, -4, 0.3]]
    boxes = [*broken, box, *broken]
    assert len(kept(nms([boxes], np.ones((1, 1, len(boxes))), iou=iou))) == len(boxes)


def test_the_defaults_agree_with_opencv():
    cv2 = pytest.importorskip("cv2")
    rng = np.random.default_rng(2)
    boxes, scores = rotated.scattered(rng, 200, extent=120), rng.random(200, np.float32)
    # OpenCV counts a box that lies inside another as an IoU of 1, which one size rules out.
    boxes[:, 2:4] = 25, 10
    rectangles = [((x, y), (w, h), np.degrees(angle)) for x, y, w, h, angle in boxes.tolist()]
    wanted = cv2.dnn.NMSBoxesRotated(rectangles, scores.tolist(), 0.0, 0.3)
    assert 50 < len(wanted) < 150
    assert nms([boxes], [[scores]])["Index"].data.ravel().tolist() == list(wanted)


@pytest.mark.parametrize("count", [0, 1, 7, 16, 37, 2051])
def test_the_other_styles_act_as_boxes_with_one_class_each(every_isa, count):
    rng = np.random.default_rng(count)
    boxes = rotated.scattered(rng, 2, count, extent=20 + count // 4)
    scores = np.float32(rng.permutation(6 * count).reshape(2, 3, count) / (6 * count))
    scores[:, 1, ::3] = np.nan
    labels, best = np.nanargmax(scores, 1), np.nanmax(scores, 1)
    attrs = {"score_threshold": 0.6, "keep_top_k": 1000}
    wanted = nms(boxes, np.where(labels[:, None] == np.c_[:3], scores, 0), **attrs)
    planes = boxes.swapaxes(1, 2)
    layouts = {
        "yolov8": np.hstack([planes[:, :4], scores, planes[:, 4:]]),
        "rows": np.dstack([boxes[..., :4], best, labels, boxes[..., 4]]),
    }
    for style, x in layouts.items():
        x = guarded(np.ascontiguousarray(x, np.float32))
        assert_all_same(run("rotated_nms", {"X": x}, {"style": style, **attrs}), wanted)


@pytest.mark.parametrize(
    ("style", "x", "scores", "message"),
    [
        ("boxes", (1, 2, 4), (1, 1, 2), r"needs \[N, M, 5\]"),
        ("boxes", (1, 2, 5), (1, 2, 1), r"must be \[N, M, 5\] and \[N, C, M\]"),
        ("boxes", (1, 2, 5), None, "Scores is missing"),
        ("yolov8", (1, 5, 9), None, "at least one class"),
        ("yolov8", (1, 6, 9), (1, 1, 9), "has its scores in X"),
        ("rows", (1, 300, 6), None, r"needs \[N, M, 7\]"),
    ],
)
def test_errors_name_the_layout(style, x, scores, message):
    inputs = {"X": np.zeros(x)} | ({"Scores": np.zeros(scores)} if scores else {})
    with pytest.raises(InvalidArgumentError, match=message):
        run("rotated_nms", inputs, {"style": style, "score_threshold": 0.5})
