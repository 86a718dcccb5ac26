"""Frames in a camera's format, and crops at a fixed size."""

import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from support.memory import guarded
from support.pixels import FORMATS, SAMPLINGS, YUV, frame_of, noise, resized, rgb_of

FITS = ["stretch", "letterbox", "letterbox_top_left", "center_crop"]
RAW = {"scale": 1.0, "layout": "NHWC"}


def converted(frame, size, **attrs):
    attrs |= {"size": list(size), "dtype": "uint8", "layout": "NHWC"}
    return run("prepare_image", {"Image": frame}, attrs)["Out"].data[0]


def assert_same(got, want):
    for name in want:
        np.testing.assert_array_equal(got[name].data, want[name].data, strict=True)
        np.testing.assert_equal(got[name].lod, want[name].lod)


@pytest.mark.parametrize("name", FORMATS)
def test_each_pixel_is_the_nearest_to_the_standards(every_isa, name):
    spaces = ["bt601", "bt709", "bt601_full", "bt709_full"]
    for space, size in zip(
        spaces * 2, [(6, 70)] * 4 + [(2, 2), (2, 4), (4, 2), (8, 32)], strict=True
    ):
        frame = frame_of(name, *size)
        for at_end in (True, False):
            placed = guarded(frame, at_end=at_end)
            got = converted(placed, size, pixel_format=name, color_space=space)
            np.testing.assert_allclose(got, rgb_of(frame, name, space), rtol=0, atol=0.5001)


@pytest.mark.parametrize("name", FORMATS)
def test_a_frame_gives_exactly_what_its_rgb_picture_gives(every_isa, name):
    rng = np.random.default_rng(FORMATS.index(name))
    for sampling in SAMPLINGS * 3:
        size = 2 * rng.integers(1, [12, 40])
        frame = guarded(frame_of(name, *size))
        rgb = converted(frame, size.tolist(), pixel_format=name)
        style = {"sampling": sampling, "swap_rb": bool(rng.integers(2))}
        fitted = style | {"size": rng.integers(1, 50, 2).tolist(), "fit": str(rng.choice(FITS))}
        fitted["layout"] = str(rng.choice(["NCHW", "NHWC"]))
        form = {"channels": int(rng.choice([1, 3])), "dtype": str(rng.choice(["float32", "uint8"]))}
        corners = np.sort(rng.uniform(-0.2, 1.2, (4, 2, 2)), axis=1) * size[::-1]
        boxes = {"Boxes": corners.reshape(4, 4)}
        for op, more, attrs in [
            ("prepare_image", {}, fitted | form),
            ("crop_boxes", boxes, style | {"height": 7}),
            ("crop_boxes", boxes, fitted),
        ]:
            got = run(op, {"Image": frame, **more}, attrs | {"pixel_format": name})
            assert_same(got, run(op, {"Image": rgb, **more}, attrs))


@pytest.mark.parametrize("name", [*YUV, "gray"])
def test_a_batch_is_its_frames(name):
    first, other = frame_of(name, 6, 10), frame_of(name, 4, 8)
    attrs = {"size": [5, 7], "pixel_format": name}
    want = run("prepare_image", {"Image": [first, ~first, other]}, attrs)
    assert want["Transform"].data[:, 4:].tolist() == [[10, 6], [10, 6], [8, 4]]
    for pair in ([first, ~first], [np.atleast_3d(first), np.atleast_3d(~first)]):
        assert_same(run("prepare_image", {"Image": [np.stack(pair), other]}, attrs), want)


@pytest.mark.parametrize(
    ("name", "shape", "rule"),
    [
        ("nv12", (8, 6), r"\[H \* 3 / 2, W\], with H and W even"),
        ("nv21", (9, 7), "even"),
        ("i420", (6, 6, 3), "even"),
        ("nv12", (6, 6, 4), "even"),
        ("yuyv", (4, 5, 2), r"\[H, W, 2\], with W even"),
        ("uyvy", (4, 8), r"\[H, W, 2\]"),
        ("bgr", (4, 4, 4), r"\[H, W, 3\]"),
        ("rgba", (4, 4, 3), r"\[H, W, 4\]"),
        ("gray", (4, 4, 3), r"\[H, W\]"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(name, shape, rule):
    with pytest.raises(InvalidArgumentError, match=rf"Image\[0\] has shape .*'{name}'.*{rule}"):
        converted(noise(*shape), (2, 2), pixel_format=name)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_crops_at_a_size_keep_the_lod_of_their_boxes(every_isa, sampling):
    images = [guarded(noise(*shape)) for shape in [(20, 30, 3), (4, 4), (9, 40, 4)]]
    rows = [[2.5, 3, 17, 11.2], [-5, -5, 99, 99], [1, 1, np.nan, 3], [30, 2, 40, 9], [50, 0, 60, 5]]
    boxes = Tensor(np.float32(rows), [[0, 1, 3], [0, 3, 3, 5]])
    attrs = RAW | {"size": [6, 19], "sampling": sampling, "pad_value": 7.0}
    out = run("crop_boxes", {"Image": images, "Boxes": boxes}, attrs)["Out"]
    blank = np.full((1, 1), 7)
    cuts = [images[0][3:12, 2:17], images[0], blank, images[2][2:, 30:], blank]
    np.testing.assert_allclose(out.data, [resized(c, 6, 19, sampling) for c in cuts], atol=1e-3)
    np.testing.assert_equal(out.lod, boxes.lod)


@pytest.mark.parametrize("fit", FITS)
def test_a_crop_with_a_margin_is_fitted_like_an_image(fit):
    image, attrs = noise(40, 50, 3), {"size": [9, 9], "fit": fit, "mean": [0.1, 0.2, 0.3]}
    boxes = [[10, 8, 30, 16], [40, 30, 48, 38], [-np.inf, 0, np.inf, 40], [9, 9, 3, 3]]
    got = run("crop_boxes", {"Image": image, "Boxes": boxes}, attrs | {"margin": 0.25})["Out"].data
    cuts = [image[6:18, 5:35], image[28:, 38:], image, np.full((1, 1), 114, np.uint8)]
    np.testing.assert_allclose(got, run("prepare_image", {"Image": cuts}, attrs)["Out"].data, 1e-6)


def test_no_boxes_give_no_crops_and_a_fit_needs_a_size():
    inputs = {"Image": noise(4, 4, 3), "Boxes": np.zeros((0, 6), np.float32)}
    out = run("crop_boxes", inputs, {"size": [2, 5]})["Out"]
    assert (out.data.shape, out.lod[0].tolist()) == ((0, 3, 2, 5), [0, 0])
    with pytest.raises(InvalidArgumentError, match=r"'letterbox'.*need a size"):
        run("crop_boxes", inputs, {"fit": "letterbox"})
    with pytest.raises(InvalidArgumentError, match="size has 1 entries"):
        run("crop_boxes", inputs, {"size": [2]})
