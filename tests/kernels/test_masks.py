"""decode_masks and class_map against references that compute every pixel."""

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_kernels.limits import Limits
from lodserve_kernels.registry import find_operator
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import as_tensors
from lodserve_server.settings import Settings
from support.masks import bitmaps, letterbox, runs_of, to_source
from support.memory import guarded

INPUT = [96, 128]
SOURCES = [(25, 171), (50, 21), (9, 13), (1, 1), (24, 32), (60, 90), (50, 70)]
# The last two are a centre crop and a stretch.
TRANSFORMS = np.float32(
    [letterbox(source, INPUT) for source in SOURCES[:-2]]
    + [[2, 2, -26, -12, 90, 60], [128 / 70, 96 / 50, 0, 0, 70, 50]]
)
GRIDS = [(1, 1), (12, 16), (13, 83)]
UNSURE = 1e-4  # Float32 may put a pixel this close to a border on either side.


def normal(*shape):
    return guarded(np.random.default_rng(shape).normal(size=shape).astype(np.float32))


def whole_image(source):
    return [[1, 1, 0, 0, *source[::-1]]]


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("grid", GRIDS)
def test_masks_match_the_reference(grid):
    rng = np.random.default_rng(0)
    sizes = np.repeat(TRANSFORMS[:, None, 4:], 4, axis=0)
    boxes = np.sort(rng.uniform(-0.2, 1.2, (len(sizes), 2, 2)), axis=1) * sizes
    boxes[::4] = [[-np.inf], [np.inf]]
    boxes[1::4] = boxes[1::4].round()
    boxes = np.float32(boxes.reshape(-1, 4))
    prototypes, coefficients = normal(len(SOURCES), 5, *grid), normal(len(boxes), 5)
    inputs = {
        "Prototypes": prototypes,
        "Coefficients": coefficients,
        "Boxes": Tensor.from_lengths(guarded(boxes), [4] * len(SOURCES)),
        "Transform": TRANSFORMS,
    }
    result = run("decode_masks", inputs, {"input_size": INPUT})
    np.testing.assert_array_equal(result["Out"].data, boxes)
    runs = result["Masks"].sequences()
    for image, source in enumerate(SOURCES):
        y, x = np.indices(source)
        for row, got in enumerate(bitmaps(result["Masks"], image, source), 4 * image):
            cells = np.tensordot(np.float64(coefficients[row]), prototypes[image], 1)
            logits = to_source(cells, TRANSFORMS[image], INPUT)
            x1, y1, x2, y2 = boxes[row]
            logits[(x < x1) | (x >= x2) | (y < y1) | (y >= y2)] = -1
            assert (got == (logits > 0))[abs(logits) > UNSURE].all()
            np.testing.assert_array_equal(runs[row], runs_of(got))


def one_row(logits, width, **attrs):
    inputs = {
        "Prototypes": np.float32([[[logits]]]),
        "Coefficients": [[1.0]],
        "Boxes": [[0.0, 0, width, 1]],
        "Transform": whole_image((1, width)),
    }
    return run("decode_masks", inputs, {"input_size": [1, width], **attrs})["Masks"].data.tolist()


@pytest.mark.usefixtures("every_isa")
def test_zero_and_nan_are_outside_a_mask():
    assert one_row([1, 0, 1, 0, 0], 5) == [[0, 0, 1], [0, 2, 3]]
    assert one_row([np.nan, np.inf, -np.inf, -1, 1], 5) == [[0, 1, 2], [0, 4, 5]]
    assert one_row([1, -1], 3) == [[0, 0, 1]]


def test_the_most_ragged_mask_fits_unless_max_runs_forbids_it():
    stripes = [1, -1] * 20 + [1]
    assert len(one_row(stripes, 410, max_runs=21)) == 21
    with pytest.raises(TooLargeError, match=r"21 runs, more than max_runs allows \(20\)"):
        one_row(stripes, 410, max_runs=20)


@pytest.mark.parametrize(
    ("drop_empty", "kept", "lod"),
    [
        (False, [0, 1, 2, 3], [[0, 2, 2, 4], [0, 0, 2, 2, 3]]),
        (True, [1, 3], [[0, 1, 1, 2], [0, 2, 3]]),
    ],
)
def test_empty_masks_and_images_keep_their_places(drop_empty, kept, lod):
    boxes = np.float32([[k, 0.5, 0, 0, 2, 2] for k in range(4)])
    boxes[2:, 5] = np.nan, 1
    inputs = {
        "Prototypes": np.ones((3, 1, 2, 2), np.float32),
        "Coefficients": [[-1.0], [1], [1], [1]],
        "Boxes": Tensor.from_lengths(boxes, [2, 0, 2]),
        "Transform": whole_image((2, 2)) * 3,
    }
    result = run("decode_masks", inputs, {"input_size": [2, 2], "drop_empty": drop_empty})
    np.testing.assert_array_equal(result["Out"].data, boxes[kept])
    assert [level.tolist() for level in result["Masks"].lod] == lod
    assert result["Out"].lod[0].tolist() == lod[0]


def large_masks(count, side=3000):
    y, x = np.indices((160, 160)) - 80
    return {
        "Prototypes": np.float32([[55**2 - x**2 - y**2]]),
        "Coefficients": np.ones((count, 1), np.float32),
        "Boxes": np.float32([[0, 0, 4000, side]] * count),
        "Transform": np.float32([letterbox((3000, 4000), (640, 640))]),
    }


def plan_within(limits, op, inputs):
    return find_operator(op).plan(as_tensors(inputs), {"input_size": [640, 640]}, limits)


def test_300_large_masks_on_12_megapixels_fit_the_default_limits():
    settings = Settings()
    limits = Limits(max_output_size=settings.max_message_size, max_work=settings.max_work // 10)
    masks = plan_within(limits, "decode_masks", large_masks(300)).run_here()["Masks"]
    assert np.diff(masks.lod[1]) == pytest.approx([2 * 55 * 25] * 300, abs=5)


def test_small_boxes_set_little_memory_aside_and_large_ones_cost_work():
    limits = Limits(max_output_size=1 << 20, max_work=10**6)
    plan_within(limits, "decode_masks", large_masks(50, side=10)).run_here()
    with pytest.raises(TooLargeError, match="--max-work"):
        plan_within(Limits(max_work=10**7), "decode_masks", large_masks(300, side=3000)).run_here()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Coefficients": np.ones((2, 3))}, r"must be \[2, 1\]: a row for each box"),
        ({"Boxes": np.ones((2, 5))}, r"must be \[K, 4\] or \[K, 6\]"),
        ({"Boxes": Tensor.from_lengths(np.ones((2, 4)), [1, 1])}, "Boxes has 2 sequences"),
        ({"Prototypes": np.ones((1, 1, 0, 4))}, "only its first dimension may be 0"),
        ({"Transform": np.ones((2, 6))}, r"must be \[1, 6\]"),
        ({"Transform": [[0.0, 1, 0, 0, 4, 4]]}, r"Transform\[0\] .* positive scales"),
        ({"Transform": [[1.0, 1, 0, 0, 1e9, 4]]}, "from 1 to 65536"),
    ],
)
def test_inputs_that_do_not_fit_together_are_refused(change, message):
    with pytest.raises(InvalidArgumentError, match=message):
        run("decode_masks", large_masks(2) | change, {"input_size": [640, 640]})


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("grid", GRIDS)
def test_class_maps_match_the_reference_in_both_layouts(grid, channels):
    # The sums give wide areas of one class as well as ragged borders.
    x = guarded(normal(len(SOURCES), channels, *grid).cumsum(2).cumsum(3))
    attrs = {"input_size": INPUT, "threshold": 0.25}
    out = run("class_map", {"X": x, "Transform": TRANSFORMS}, attrs)["Out"]
    assert out.data.dtype == np.uint8
    for image, got in enumerate(out.sequences()):
        scores = to_source(x[image], TRANSFORMS[image], INPUT)
        if channels == 1:
            scores = np.stack([np.full(SOURCES[image], 0.25), scores[0]])
        chosen = np.take_along_axis(scores, got.reshape(1, *SOURCES[image]), 0)
        assert (scores.max(0) - chosen).max() < UNSURE
    inputs = {"X": guarded(x.transpose(0, 2, 3, 1).copy()), "Transform": TRANSFORMS}
    last = run("class_map", inputs, attrs | {"layout": "NHWC"})["Out"]
    np.testing.assert_array_equal(last.data, out.data)


@pytest.mark.usefixtures("every_isa")
def test_a_class_map_with_many_classes_ties_and_nan():
    x = np.zeros((1, 300, 1, 4), np.float32)
    x[0, [299, 7, 9, 0, 5], 0, [0, 1, 1, 2, 3]] = [1, 2, 2, np.nan, np.inf]
    out = run("class_map", {"X": x, "Transform": whole_image((1, 4))}, {"input_size": [1, 4]})
    assert out["Out"].data.tolist() == [299, 7, 1, 5]


def test_a_tall_class_map_is_whole_across_the_parts_that_threads_share():
    x, transform = normal(1, 2, 3, 5), np.float32([letterbox((700, 600), INPUT)])
    out = run("class_map", {"X": x, "Transform": transform}, {"input_size": INPUT})["Out"]
    background, foreground = to_source(x[0], transform[0], INPUT).reshape(2, -1)
    assert (out.data == (foreground > background))[abs(foreground - background) > UNSURE].all()


def test_a_class_map_is_charged_for_its_borders():
    limits, x = Limits(max_work=5 * 10**6), normal(1, 20, 40, 40)
    inputs = {"X": x, "Transform": whole_image((640, 640))}
    assert not plan_within(limits, "class_map", inputs | {"X": 0 * x}).run_here()["Out"].data.any()
    with pytest.raises(TooLargeError, match="--max-work"):
        plan_within(limits, "class_map", inputs).run_here()
