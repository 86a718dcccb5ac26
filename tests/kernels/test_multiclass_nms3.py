import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support.golden import assert_all_same
from support.memory import guarded
from support.nms import OPEN, apart, first, iou_matrix, kept, on_a_grid, scattered
from support.workers import run_on_workers

LENGTHS = [0, 1, 3, 4, 5, 8, 9, 16, 17, 33, 70]
CHOICES = {
    "score_threshold": [-np.inf, 0.0, 0.25],
    "nms_top_k": [-1, -1, 1, 17, 2**62],
    "keep_top_k": [-1, -1, 2, 20, 2**62],
    "background_label": [-1, 0, 2, 2**40],
    "normalized": [False, True],
    "nms_threshold": [-1.0, 0.0, 0.25, 0.5, 0.9, 1.0],
    "nms_eta": [1.0, 1.5, 0.9],
}


@np.errstate(all="ignore")
def survivors(boxes, scores, attrs):
    """(class, box), best first, for one image's [C, M, 4] and [C, M]. It rounds as float32 does."""
    found = []
    for label, raw in enumerate(scores):
        order = np.flatnonzero(
            (raw > attrs["score_threshold"]) & (label != attrs["background_label"])
        )
        iou = iou_matrix(boxes[label], np.float32(not attrs["normalized"]))
        threshold, chosen = np.float32(attrs["nms_threshold"]), []
        for box in first(order[np.argsort(-raw[order], kind="stable")], attrs["nms_top_k"]):
            if (iou[box, chosen] <= threshold).all():
                chosen.append(box)
                if attrs["nms_eta"] < 1 and threshold > 0.5:
                    threshold *= np.float32(attrs["nms_eta"])
        found += [(-raw[box], label, box) for box in chosen]
    return [item[1:] for item in first(sorted(found), attrs["keep_top_k"])]


def outputs(images):
    """From each image's list of (class, score, x1, y1, x2, y2, index)."""
    rows = np.float32([row for image in images for row in image]).reshape(-1, 7)
    counts = [len(image) for image in images]
    return {
        "Out": Tensor.from_lengths(rows[:, :6], counts),
        "Index": Tensor.from_lengths(rows[:, 6:].astype(np.int32), counts),
        "NmsRoisNum": Tensor(np.int32(counts)),
    }


def nms(boxes, scores, counts=None, **attrs):
    inputs = {"BBoxes": boxes, "Scores": scores} | ({} if counts is None else {"RoisNum": counts})
    return run("multiclass_nms3", inputs, OPEN | attrs)


def draw(rng):
    return {name: values[rng.integers(len(values))] for name, values in CHOICES.items()}


def spoilt(rng, *shape):
    inputs = on_a_grid(rng, *shape, sides=(-1, 5), sixteenths=(-4, 16))
    for array in inputs:
        where = rng.random(array.shape) < 0.05
        array[where] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 3e38], where.sum())
    return inputs


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("make", [scattered, on_a_grid, spoilt])
class TestAgainstTheReference:
    def test_with_shared_boxes(self, make):
        rng = np.random.default_rng(1)
        for classes, count in [*((3, count) for count in LENGTHS), (12, 60)]:
            (boxes, scores), attrs = make(rng, 2, classes, count), draw(rng)
            want = [
                [
                    (label, scores[n, label, box], *boxes[n, box], n * count + box)
                    for label, box in sorted(
                        survivors([boxes[n]] * classes, scores[n], attrs), key=lambda row: row[0]
                    )
                ]
                for n in range(2)
            ]
            assert_all_same(nms(guarded(boxes), guarded(scores), **attrs), outputs(want))

    def test_with_a_box_for_each_class(self, make):
        rng = np.random.default_rng(2)
        for classes, counts in [(3, [0, 9, 0, 2, 0]), (18, [35, 1]), (1, [4, 40]), (5, [7, 7])] * 2:
            boxes, scores = make(rng, classes, 1, sum(counts))
            scores, attrs, want = scores[:, 0], draw(rng), []
            for start, end in zip(np.cumsum(counts) - counts, np.cumsum(counts), strict=True):
                found = survivors(boxes[:, start:end], scores[:, start:end], attrs)
                rows = [(label, start + row) for label, row in sorted(found)]
                want.append([(c, scores[c, r], *boxes[c, r], r * classes + c) for c, r in rows])
            got = nms(guarded(boxes.swapaxes(0, 1)), guarded(scores.T), counts, **attrs)
            assert_all_same(got, outputs(want))


def test_ties_go_to_the_lower_class_then_the_lower_box():
    out = nms(apart(700), np.full((1, 3, 700), 0.5), nms_top_k=2, keep_top_k=3)
    assert kept(out) == [(0, 0.5, 0), (0, 0.5, 1), (1, 0.5, 0)]


def test_a_nan_iou_suppresses_and_a_nan_score_does_not():
    out = nms(np.ones((1, 3, 4)), [[[np.nan, 0.5, 0.25]]], nms_threshold=1)
    assert kept(out) == [(0, 0.5, 1)]


def test_a_lod_stands_in_for_rois_num():
    boxes, scores = scattered(np.random.default_rng(3), 9, 1, 3)
    got = nms(Tensor(boxes, [[0, 4, 4, 9]]), scores[:, 0])
    assert_all_same(got, nms(boxes, scores[:, 0], [4, 0, 5]))


def test_one_long_image_does_not_make_room_for_all_the_others():
    counts = np.int32([3000] + [0] * 200_000)
    out = nms(apart(3000).swapaxes(0, 1), np.ones((3000, 1)), counts)
    np.testing.assert_array_equal(out["NmsRoisNum"].data, counts)


def test_workers_give_the_same():
    boxes, scores = scattered(np.random.default_rng(4), 9, 20, 150)
    got = run_on_workers(3, "multiclass_nms3", {"BBoxes": boxes, "Scores": scores}, OPEN)
    assert_all_same(got, nms(boxes, scores))


@pytest.mark.parametrize(
    ("boxes", "scores", "counts", "attrs"),
    [
        ((2, 3, 4), (2, 1, 3), None, {"nms_top_k": 0}),
        ((2, 3, 4), (2, 1, 3), None, {"keep_top_k": 0}),
        ((2, 0, 4), (2, 2**50, 0), None, {}),
        ((0, 2**40, 4), (0, 5, 2**40), None, {}),
        ((3, 2, 4), (3, 2), [1, 2], {"nms_top_k": 0}),
        ((3, 0, 4), (3, 0), [1, 2], {}),
        ((0, 2**50, 4), (0, 2**50), [0, 0], {}),
        ((0, 2, 4), (0, 2), np.int32([]), {}),
    ],
)
def test_nothing_to_keep(boxes, scores, counts, attrs):
    out = nms(np.ones(boxes, np.float32), np.ones(scores, np.float32), counts, **attrs)
    assert_all_same(out, outputs([[]] * (boxes[0] if counts is None else len(counts))))


@pytest.mark.parametrize(
    ("scores", "counts", "message"),
    [
        ((3, 2), None, "missing input RoisNum, or a LoD on BBoxes"),
        ((3, 2), [1, 1], r"RoisNum sums to 2, but must sum to the rows of BBoxes \(3\)"),
        ((3, 2), [2**31 - 1, 2**31 - 1, 5], "RoisNum sums to 4294967299"),
        ((3, 2), [4, -1], r"RoisNum\[1\] = -1"),
        ((3, 5), [3], r"must be \[M, C, 4\] and \[M, C\]"),
        ((3, 1, 2), [3], r"must be \[M, C\] if RoisNum is given"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(scores, counts, message):
    with pytest.raises(InvalidArgumentError, match=message):
        nms(np.ones((3, 2, 4)), np.ones(scores), counts)


def test_a_huge_empty_batch_is_refused():
    with pytest.raises(TooLargeError, match="NmsRoisNum"):
        nms(np.empty((2**40, 0, 4), np.float32), np.empty((2**40, 1, 0), np.float32))


def test_whole_pixels_choose_as_opencv_does_and_keep_the_fractions(every_isa):
    cv2 = pytest.importorskip("cv2")
    boxes, scores = scattered(np.random.default_rng(0), 1, 1, 100)
    boxes -= 10
    rectangles = np.int32(np.c_[boxes[0, :, :2], boxes[0, :, 2:] - boxes[0, :, :2]])
    wanted = list(cv2.dnn.NMSBoxes(rectangles.tolist(), scores.ravel().tolist(), 0.0, 0.3))
    whole, exact = (
        run("multiclass_nms3", {"BBoxes": boxes, "Scores": scores}, {**OPEN, "whole_pixels": flag})
        for flag in (True, False)
    )
    assert whole["Index"].data.ravel().tolist() == wanted != exact["Index"].data.ravel().tolist()
    np.testing.assert_array_equal(whole["Out"].data[:, 2:], boxes[0, wanted])
