import mmap

import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor
from support.golden import assert_all_same
from support.memory import guarded, unaligned
from support.nms import OPEN, apart, first, iou_matrix, kept, on_a_grid, scattered
from support.workers import run_on_workers

DEFAULTS = {"post_threshold": 0.0, "use_gaussian": False, "gaussian_sigma": 2.0, "normalized": True}
# Around one vector and around four, for every instruction set.
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 83, 130]
SIGNALLING_NAN = np.uint32(0x7FA00000).view(np.float32)


def decay_factors(boxes, attrs):
    iou = iou_matrix(boxes, 0 if attrs["normalized"] else 1)
    iou[np.triu_indices(len(boxes))] = np.nan
    largest = np.fmax.reduce(iou, axis=1, initial=0)
    if attrs["use_gaussian"]:
        factors = np.exp(attrs["gaussian_sigma"] * (largest**2 - iou**2), dtype=np.float64)
    else:
        factors = (1 - iou) / (1 - largest)
    return np.fmin.reduce(factors.astype(boxes.dtype), axis=1, initial=1)


@np.errstate(all="ignore")
def reference(boxes, scores, attrs, dtype):
    """The contract, with a full matrix for each class, computed in `dtype`."""
    attrs = DEFAULTS | attrs
    rows, indices, counts = [], [], []
    for image, corners in enumerate(boxes.astype(dtype)):
        found = []
        for label, raw in enumerate(scores[image].astype(dtype)):
            if label == attrs["background_label"]:
                continue
            order = np.flatnonzero(raw > np.float32(attrs["score_threshold"]))
            order = first(order[np.argsort(-raw[order], kind="stable")], attrs["nms_top_k"])
            decayed = raw[order] * decay_factors(corners[order], attrs)
            keep = decayed > np.float32(attrs["post_threshold"])
            found += [(-s, label, box) for s, box in zip(decayed[keep], order[keep], strict=True)]
        found = first(sorted(found), attrs["keep_top_k"])
        rows += [(label, -s, *corners[box]) for s, label, box in found]
        indices += [image * len(corners) + box for _, _, box in found]
        counts.append(len(found))
    lod = [np.cumsum([0, *counts])]
    return {
        "Out": Tensor(np.array(rows, np.float32).reshape(-1, 6), lod),
        "Index": Tensor(np.array(indices, np.int32).reshape(-1, 1), lod),
        "RoisNum": Tensor(np.array(counts, np.int32)),
    }


def nms(boxes, scores, **attrs):
    return run("matrix_nms", {"BBoxes": boxes, "Scores": scores}, OPEN | attrs)


def check_exactly(boxes, scores, attrs):
    """In float32 the reference rounds as the kernel does, so ties and near ties must agree."""
    want = reference(boxes, scores, OPEN | attrs, np.float32)
    got = nms(guarded(boxes), guarded(scores), **attrs)
    assert_all_same(got, want, rtol=3e-7 if attrs.get("use_gaussian") else 0)


def random_attrs(rng, thresholds):
    choices = {
        "score_threshold": thresholds,
        "post_threshold": thresholds,
        "nms_top_k": [-1, -7, 1, 6, 17, 40, 2**62],
        "keep_top_k": [-1, 1, 2, 5, 20, 70, 2**62],
        "background_label": [-1, -1, 0, 2, 2**40],
        "normalized": [False, True],
        "use_gaussian": [False, True],
        "gaussian_sigma": [0.5, 2.0, 0.0, -1.0],
    }
    return {name: values[rng.integers(len(values))] for name, values in choices.items()}


@pytest.mark.usefixtures("every_isa")
class TestAgainstTheFullMatrix:
    def test_in_float64(self):
        rng = np.random.default_rng(1)
        for count in LENGTHS:
            boxes, scores = scattered(rng, 2, 3, count)
            attrs = random_attrs(rng, [0.0, 0.05, 0.3])
            got = nms(guarded(boxes, at_end=False), guarded(scores, at_end=False), **attrs)
            assert_all_same(got, reference(boxes, scores, attrs, np.float64), rtol=1e-5)

    def test_with_ties(self):
        rng = np.random.default_rng(2)
        for count in LENGTHS * 2:
            check_exactly(*on_a_grid(rng, 2, 3, count), random_attrs(rng, [0.0, 0.25, 0.5]))

    @pytest.mark.parametrize("sides", [(0, 5), (-3, 6)], ids=["upright", "inverted"])
    def test_with_negative_scores(self, sides):
        rng = np.random.default_rng(3)
        for count in LENGTHS * 2:
            inputs = on_a_grid(rng, 1, 3, count, sides=sides, sixteenths=(-16, 4))
            check_exactly(*inputs, random_attrs(rng, [-np.inf, -2.0, -0.5, 0.0]))

    def test_with_nan_and_infinities(self):
        rng = np.random.default_rng(4)
        odd = np.float32([np.nan, -np.nan, SIGNALLING_NAN, np.inf, -np.inf, -0.0, 3e38, 1e-45])
        for count in LENGTHS * 2:
            inputs = on_a_grid(rng, 1, 3, count, sides=(-1, 5), sixteenths=(-4, 16))
            for array in inputs:
                spoilt = rng.random(array.shape) < 0.1
                array[spoilt] = rng.choice(odd, spoilt.sum())
            check_exactly(*inputs, random_attrs(rng, [-np.inf, -0.125, 0.0, 0.25]))

    @pytest.mark.parametrize("make", [scattered, on_a_grid])
    def test_with_scores_collected_in_several_bands(self, make):
        rng = np.random.default_rng(5)
        boxes, scores = make(rng, 1, 30, 67)
        crowded = boxes + np.float32([0, 0, 40, 40])
        for nms_top_k, keep_top_k in [(-1, 150), (50, -1)]:
            attrs = {"nms_top_k": nms_top_k, "keep_top_k": keep_top_k, "background_label": 3}
            check_exactly(crowded, scores, attrs)


@pytest.mark.usefixtures("every_isa")
class TestRules:
    def test_ties_go_to_the_lower_class_then_the_lower_box(self):
        out = nms(apart(700), np.full((1, 3, 700), 0.5), nms_top_k=2, keep_top_k=5)
        assert kept(out) == [(0, 0.5, 0), (0, 0.5, 1), (1, 0.5, 0), (1, 0.5, 1), (2, 0.5, 0)]

    @pytest.mark.parametrize("copies", [0, 1000])
    def test_a_raw_score_equal_to_the_last_decayed_one_can_still_win(self, copies):
        # Copies of the best box decay to nothing, but push the tied score into a later band.
        boxes = [[[0, 0, 2, 2], [0, 0, 2, 1]] + [[0, 0, 2, 2]] * copies]
        scores = np.zeros((1, 2, 2 + copies))
        scores[0, 0, 0] = 0.375
        scores[0, 1] = [1, 0.75, *np.linspace(0.5, 0.7, copies)]
        assert kept(nms(boxes, scores, keep_top_k=2)) == [(1, 1, 0), (0, 0.375, 0)]
        assert kept(nms(boxes, scores[:, ::-1], keep_top_k=2)) == [(0, 1, 0), (0, 0.375, 1)]

    def test_the_two_zeros_tie(self):
        out = nms(apart(3), [[[-0.0, 0.0, -0.0]]], score_threshold=-1, post_threshold=-1)
        assert kept(out) == [(0, 0, 0), (0, 0, 1), (0, 0, 2)]

    def test_a_nan_score_suppresses_nothing(self):
        out = nms([[[0, 0, 1, 1]] * 2], [[[np.nan, 0.5]]], score_threshold=-np.inf, nms_top_k=1)
        assert kept(out) == [(0, 0.5, 1)]

    def test_duplicates_decay_to_exactly_zero(self):
        boxes, _ = scattered(np.random.default_rng(6), 50, 1, 1)
        out = nms(boxes.repeat(20, axis=1), np.ones((50, 1, 20)))
        assert kept(out) == [(0, 1, 20 * image) for image in range(50)]

    def test_decay_lifts_a_negative_score_towards_zero(self):
        attrs = {"score_threshold": -2, "post_threshold": -2, "keep_top_k": 2}
        out = nms(apart(2)[:, [0, 1, 0]], [[[-0.25, -0.5, -1]]], **attrs)
        assert kept(out) == [(0, 0, 2), (0, -0.25, 0)]

    def test_decay_can_lift_a_negative_score_to_the_top(self):
        # The second box is inverted and has an IoU of 3 with the first, so the last gets -1/2.
        boxes = [[[0, 0, 4, 4], [4, 3, 0, 0], [8, 8, 9, 9], [6, 6, 7, 7]]]
        out = nms(boxes, [[[1, 0.5, 0.25, -8]]], score_threshold=-9, keep_top_k=1)
        assert kept(out) == [(0, 4, 3)]

    def test_an_infinite_threshold_admits_nothing(self):
        assert kept(nms(apart(1), [[[np.inf]]], score_threshold=1e300)) == []

    def test_inputs_may_be_unaligned(self):
        boxes, scores = scattered(np.random.default_rng(7), 2, 7, 83)
        assert_all_same(nms(unaligned(boxes), unaligned(scores)), nms(boxes, scores))


@pytest.mark.parametrize(
    ("shape", "attrs"),
    [
        ((2, 3, 4), {"nms_top_k": 0}),
        ((2, 3, 4), {"keep_top_k": 0}),
        ((2, 1, 4), {"background_label": 0}),
        ((2, 3, 0), {}),
        ((2, 0, 4), {}),
        ((0, 3, 4), {}),
        ((2, 2**50, 0), {}),
        ((0, 2**20, 2**40), {}),
    ],
)
def test_nothing_to_keep(shape, attrs):
    images, _, count = shape
    out = nms(np.ones((images, count, 4), np.float32), np.ones(shape, np.float32), **attrs)
    lod = [[0] * (images + 1)]
    want = {
        "Out": Tensor(np.empty((0, 6), np.float32), lod),
        "Index": Tensor(np.empty((0, 1), np.int32), lod),
        "RoisNum": Tensor(np.zeros(images, np.int32)),
    }
    assert_all_same(out, want)


def test_a_batch_equals_its_images():
    boxes, scores = scattered(np.random.default_rng(8), 5, 4, 50)
    scores *= np.float32([1, 0.32, 0, 1, 0.35])[:, None, None]
    attrs = {"score_threshold": 0.3, "keep_top_k": 40}
    batch = nms(boxes, scores, **attrs)
    assert len(set(batch["RoisNum"].data)) == 4
    for image in range(5):
        single = nms(boxes[image : image + 1], scores[image : image + 1], **attrs)
        np.testing.assert_array_equal(batch["Out"].sequences()[image], single["Out"].data)
        indices = batch["Index"].sequences()[image]
        np.testing.assert_array_equal(indices, single["Index"].data + 50 * image)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_any_number_of_workers_gives_the_same(workers):
    boxes, scores = scattered(np.random.default_rng(9), 9, 20, 150)
    attrs = OPEN | {"score_threshold": 0.5, "post_threshold": 0.6}
    got = run_on_workers(workers, "matrix_nms", {"BBoxes": boxes, "Scores": scores}, attrs)
    assert_all_same(got, nms(boxes, scores, **attrs))


@pytest.mark.parametrize(
    ("boxes", "scores", "message"),
    [
        ((2, 5, 4), (3, 1, 5), r"\[2, 5, 4\] and Scores \[3, 1, 5\], but their batch sizes"),
        ((1, 5, 8), (1, 2, 5), "a box must have 4 coordinates"),
        ((1, 5, 4), (1, 2, 6), "with the same number of boxes M$"),
        ((1, 5, 4), (1, 5, 2), "swap the last two axes of Scores"),
        ((5, 4), (1, 2, 5), "BBoxes has rank 2"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(boxes, scores, message):
    with pytest.raises(InvalidArgumentError, match=f"^matrix_nms: .*{message}"):
        nms(np.zeros(boxes), np.zeros(scores))


def test_the_threshold_and_the_limits_are_required():
    with pytest.raises(InvalidArgumentError, match=r"score_threshold.*nms_top_k.*keep_top_k"):
        run("matrix_nms", {"BBoxes": apart(1), "Scores": [[[1.0]]]})


def unbacked(*shape):
    """Zeros that take addresses but no memory."""
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)), mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.frombuffer(memory, np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 1, 2**30), "2147483648 boxes in the batch"),
        ((1, 2**21, 2**10), "2147483648 scores for each image"),
    ],
)
def test_counts_beyond_int32_are_refused(shape, message):
    with pytest.raises(TooLargeError, match=message):
        nms(unbacked(shape[0], shape[2], 4), unbacked(*shape), keep_top_k=1)


def test_a_huge_empty_batch_is_refused():
    with pytest.raises(TooLargeError, match="RoisNum"):
        nms(np.empty((2**40, 0, 4), np.float32), np.empty((2**40, 1, 0), np.float32))
