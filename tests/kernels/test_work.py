"""Work that shapes cannot foretell is counted, and scratch memory is held to the output limit."""

import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_kernels.limits import Limits
from lodserve_kernels.registry import find_operator
from lodserve_proto.errors import TooLargeError
from lodserve_proto.tensor import as_tensors
from lodserve_server.settings import Settings
from support.nms import OPEN, apart


def run_within(limits, op, inputs, attrs):
    return find_operator(op).plan(as_tensors(inputs), attrs, limits).run_here()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def nms(candidates, **attrs):
    scores = np.zeros((1, 1, 5000), np.float32)
    scores[..., :candidates] = 1
    return {"BBoxes": apart(5000), "Scores": scores}, OPEN | {"score_threshold": 0.5} | attrs


def regions(side):
    rois = np.float32([[0, 0, side, side]] * 100)
    return {"X": ones(1, 1, 200, 200), "ROIs": rois, "RoisNum": [100]}, {}


def cut_outs(side):
    boxes = np.float32([[0, 0, side, side]] * 10)
    return {"Image": ones(500, 500, dtype="u1"), "Boxes": boxes}, {"sampling": "bicubic"}


def resize(sampling):
    return {"Image": ones(1500, 1500, 3, dtype="u1")}, {"size": [8, 8], "sampling": sampling}


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize(
    ("op", "light", "heavy"),
    [
        ("matrix_nms", nms(2000), nms(5000)),
        ("matrix_nms", nms(5000, keep_top_k=100), nms(5000, keep_top_k=4999)),
        ("multiclass_nms3", nms(2000), nms(5000)),
        ("roi_align", regions(20), regions(200)),
        ("crop_boxes", cut_outs(20), cut_outs(500)),
        ("prepare_image", resize("bilinear"), resize("bicubic")),
        ("top_k_v2", ({"X": ones(10**5)}, {"k": 10}), ({"X": ones(10**5)}, {"k": 10**5})),
    ],
)
def test_of_two_calls_with_the_same_shapes_only_the_heavy_one_is_refused(op, light, heavy):
    limits = Limits(max_work=10_000_000)
    got, want = run_within(limits, op, *light), run(op, *light)
    np.testing.assert_array_equal(got["Out"].data, want["Out"].data)
    with pytest.raises(TooLargeError, match="--max-work"):
        run_within(limits, op, *heavy)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        (
            "matrix_nms",
            {"BBoxes": ones(1, 1, 4), "Scores": ones(1, 10_000, 1)},
            OPEN | {"keep_top_k": 1},
        ),
        ("nearest_interp_v2", {"X": ones(1, 1, 1, 1)}, {"out_h": 100_000, "out_w": 1}),
        (
            "roi_align",
            {"X": ones(1, 1, 2, 2), "ROIs": ones(1, 4), "RoisNum": [1]},
            {"pooled_height": 100_000},
        ),
        ("prepare_image", {"Image": ones(20_000, 1, 1, 1, dtype="u1")}, {"size": [1, 1]}),
    ],
)
def test_scratch_memory_counts_against_the_output_limit(op, inputs, attrs):
    with pytest.raises(TooLargeError, match="scratch memory"):
        run_within(Limits(max_output_size=1 << 20), op, inputs, attrs)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_of_a_long_row_of_ties_keeps_the_earliest(largest):
    x = np.random.default_rng(0).integers(0, 2, 500_000).astype(np.float32)
    x[[7, 300_000, 499_999]] = [2, 3, 2] if largest else [-1, -2, -1]
    got = run("top_k_v2", {"X": x}, {"k": 50, "largest": largest})["Indices"].data
    np.testing.assert_array_equal(got, np.argsort(-x if largest else x, kind="stable")[:50])


@pytest.mark.parametrize("op", ["matrix_nms", "multiclass_nms3"])
@pytest.mark.parametrize("name", ["detect_coco80", "detect_picodet_layout", "detect_face"])
def test_real_detectors_need_no_top_k_and_stay_far_below_the_default(workloads, op, name):
    batch = np.load(workloads / f"{name}.npz")
    inputs = {slot: batch[slot] for slot in ("BBoxes", "Scores")}
    limits = Limits(max_work=Settings().max_work // 10)
    assert run_within(limits, op, inputs, OPEN | {"score_threshold": 0.01})["Out"].data.size
