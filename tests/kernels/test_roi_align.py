import itertools

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support.memory import guarded
from support.workers import run_on_workers


def align(x, rois, counts=None, **attrs):
    rois = guarded(np.float32(rois))
    inputs = {"X": x, "ROIs": rois, "RoisNum": [len(rois)] if counts is None else counts}
    return run("roi_align", inputs, attrs)["Out"].data


def sample_weights(low, high, cells, bins, attrs):
    """[bins, cells], from a visit to every sample."""
    low, high = np.float64([low, high]) * attrs["spatial_scale"] - 0.5 * attrs["aligned"]
    size = (high - low if attrs["aligned"] else max(high - low, 1)) / bins
    samples = attrs["sampling_ratio"] if attrs["sampling_ratio"] > 0 else int(np.ceil(size))
    if samples <= 0:
        return np.zeros((bins, cells))
    at = (low + size * (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples))[..., None]
    near = np.maximum(0, 1 - abs(at.clip(0, cells - 1) - np.arange(cells)))
    return (near * ((at >= -1) & (at <= cells))).mean(axis=1)


def reference(x, rois, counts, attrs):
    return [
        sample_weights(y1, y2, x.shape[2], attrs["pooled_height"], attrs)
        @ x[image]
        @ sample_weights(x1, x2, x.shape[3], attrs["pooled_width"], attrs).T
        for image, (x1, y1, x2, y2) in zip(np.repeat(range(len(x)), counts), rois, strict=True)
    ]


@pytest.mark.usefixtures("every_isa")
class TestOnEveryIsa:
    def test_against_every_sample_in_float64(self):
        rng = np.random.default_rng(1)
        for channels, ratio, aligned in itertools.product([1, 5, 16, 35], [-1, 1, 2, 9], [0, 1]):
            height, width = rng.choice([1, 2, 7, 30], 2)
            x = rng.standard_normal((4, channels, height, width), np.float32)
            counts = rng.permutation([0, 0, 1, 4])
            rois = np.float32(rng.uniform(-0.5, 1.5, (5, 4)) * ([2 * width, 2 * height] * 2))
            rois[1:] = np.sort(rois[1:].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
            attrs = {
                "pooled_height": int(rng.choice([1, 3, 9])),
                "pooled_width": int(rng.choice([1, 2, 8])),
                "spatial_scale": 0.5,
                "sampling_ratio": ratio,
                "aligned": bool(aligned),
            }
            got = align(guarded(x, at_end=ratio > 1), rois, counts, **attrs)
            np.testing.assert_allclose(got, reference(x, rois, counts, attrs), atol=2e-5)

    @pytest.mark.parametrize("ratio", [-1, 2, 2**63 - 1])
    @pytest.mark.parametrize("aligned", [False, True])
    def test_any_corners_give_a_share_of_the_map(self, ratio, aligned):
        values = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e18, -1e9, 1e-45, 0, 2]
        rois = np.array([(a, a, b, b) for a, b in itertools.product(values, repeat=2)])
        x = guarded(np.ones((1, 1, 3, 3), np.float32))
        out = align(x, rois, sampling_ratio=ratio, aligned=aligned, pooled_width=3)
        assert ((out >= 0) & (out <= 1 + 1e-6)).all()
        assert not out[~np.isfinite(rois[:, 0]) | ~(rois[:, 2] < np.inf)].any()


@pytest.mark.parametrize("ratio", [-1, 2**40, 2**63 - 1])
def test_countless_samples_give_the_share_that_lies_in_the_map(ratio):
    out = align(np.ones((1, 1, 3, 7)), [[-1e9, -1e6, 1e9, 1e6]], sampling_ratio=ratio)
    np.testing.assert_allclose(out, 8 / 2e9 * 4 / 2e6, rtol=1e-3)


def test_a_bin_with_no_samples_is_zero():
    assert not align(np.ones((1, 2, 4, 4)), [[2, 2, 2, 2], [3, 3, 1, 1]], aligned=True).any()


@pytest.mark.parametrize("half", [0, 0.5])
def test_samples_on_the_border_count(half):
    centres = np.array([-1.25, -1, 0.5, 2, 2.25]) + 0.5
    rois = [[at - half, 0, at + half, 1] for at in centres]
    out = align([[[[2.0, 4.0]]]], rois, aligned=True, sampling_ratio=1)
    assert out.ravel().tolist() == [0, 2, 3, 4, 0]


def test_many_regions_on_workers_equal_a_few_at_a_time():
    rng = np.random.default_rng(2)
    x, rois = rng.random((1, 20, 9, 9), np.float32), rng.uniform(0, 9, (4, 4))
    inputs = {"X": x, "ROIs": Tensor(np.tile(rois, (500, 1)), [[0, 2000]])}
    got = run_on_workers(3, "roi_align", inputs, {"pooled_width": 30})["Out"]
    assert got.lod == ()
    np.testing.assert_array_equal(
        got.data, np.tile(align(x, rois, pooled_width=30), (500, 1, 1, 1))
    )


@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        ((0, 2, 3, 3), []),
        ((2, 2, 3, 3), [0, 0]),
        ((1, 0, 2**25, 2**25), [2]),
        ((1, 2, 0, 2**50), [2]),
    ],
)
def test_empty_inputs(shape, counts):
    out = align(np.ones(shape, np.float32), np.ones((sum(counts), 4)), np.int32(counts))
    np.testing.assert_array_equal(out, np.zeros((sum(counts), shape[1], 1, 1), "f"), strict=True)


def test_bad_requests_are_refused():
    x = np.ones((1, 1, 2, 2))
    with pytest.raises(InvalidArgumentError, match=r"RoisNum describes 2 images, .* X \(1\)"):
        align(x, np.ones((2, 4)), [1, 1])
    with pytest.raises(InvalidArgumentError, match=r"\[2, 5\], but a region must have 4"):
        align(x, np.ones((2, 5)))
    with pytest.raises(TooLargeError, match="output Out"):
        align(x, np.ones((1, 4)), pooled_height=2**40, pooled_width=2**40)
