import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError
from support import rotated
from support.memory import guarded
from support.nms import first, kept

IOUS = {"polygon": rotated.polygon_ious, "probabilistic": rotated.probabilistic_ious}


def nms(boxes, scores, **attrs):
    inputs = {"BBoxes": guarded(np.float32(boxes)), "Scores": guarded(np.float32(scores))}
    return run("rotated_nms", inputs, {"score_threshold": 0.0, **attrs})


def survivors(ious, scores, attrs):
    """(class, score, box) for one image, best first."""
    found = []
    for label, raw in enumerate(scores):
        order = np.argsort(-raw, kind="stable")
        order = order[
            (raw[order] > attrs["score_threshold"]) & (label != attrs["background_label"])
        ]
        better = []
        for box in first(order, attrs["nms_top_k"]):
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
        for threshold, top_k, keep, background in [(0.1, -1, -1, -1), (0.4, 20, 30, 1)]:
            attrs = {"iou": iou, "method": method, "nms_threshold": threshold, "nms_top_k": top_k}
            attrs |= {"keep_top_k": keep, "background_label": background, "score_threshold": 0.125}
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


def decode(x, style, classes):
    attrs = {"style": style, "class_num": classes}
    out = run("decode_rotated_boxes", {"X": guarded(np.float32(x))}, attrs)
    return out["BBoxes"].data, out["Scores"].data


@pytest.mark.parametrize("cells", [0, 1, 7, 16, 37, 1024, 2051])
def test_a_dense_head_keeps_each_best_class(every_isa, cells):
    x = np.random.default_rng(cells).integers(1, 9, (2, 8, cells)) / 8
    x[:, 5, ::3] = np.nan
    boxes, scores = decode(x, "yolov8", 3)
    np.testing.assert_array_equal(boxes, x[:, [0, 1, 2, 3, 7]].swapaxes(1, 2))
    is_best = np.nan_to_num(x[:, 4:7]).argmax(1)[:, None] == np.arange(3)[:, None]
    np.testing.assert_array_equal(scores, np.where(is_best, x[:, 4:7], 0))


def test_rows_give_their_score_to_their_class(every_isa):
    x = np.random.default_rng(0).random((2, 70, 7), np.float32)
    x[..., 5] = np.resize([0, 1, 2, 3, -1, 0.5, np.nan, np.inf, 1e30], (2, 70))
    boxes, scores = decode(x, "rows", 3)
    np.testing.assert_array_equal(boxes, x[..., [0, 1, 2, 3, 6]])
    np.testing.assert_array_equal(scores, (x[:, None, :, 5] == np.c_[:3]) * x[:, None, :, 4])


def test_errors_name_the_layout():
    with pytest.raises(InvalidArgumentError, match=r"class_num = 15 needs \[N, 20, M\]"):
        decode(np.zeros((1, 19, 4)), "yolov8", 15)
    with pytest.raises(InvalidArgumentError, match=r"needs \[N, M, 7\]"):
        decode(np.zeros((1, 300, 6)), "rows", 15)
    with pytest.raises(InvalidArgumentError, match="a box must have 5 coordinates"):
        nms(np.zeros((1, 2, 4)), np.zeros((1, 1, 2)))
