import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor
from support.memory import guarded
from support.pixels import SAMPLINGS, noise, resized
from support.workers import run_on_workers

sides = st.integers(1, 40)
images = st.builds(
    lambda height, width, channels, at_end: guarded(noise(height, width, *channels), at_end=at_end),
    sides,
    sides,
    st.sampled_from([(3,), (), (1,), (4,)]),
    st.sampled_from([True, False]),
)
styles = st.fixed_dictionaries(
    {
        "sampling": st.sampled_from(SAMPLINGS),
        "swap_rb": st.booleans(),
        "scale": st.sampled_from([1 / 255, 1 / 127.5]),
        "mean": st.sampled_from([[0.485, 0.456, 0.406], [1.0]]),
        "std": st.sampled_from([[0.229, 0.224, 0.225], [-0.5]]),
    }
)
fits = st.sampled_from(["stretch", "letterbox", "letterbox_top_left", "center_crop", "pad"])
RAW = {"scale": 1.0, "layout": "NHWC"}


def normalised(pixels, style):
    ordered = pixels[..., ::-1] if style["swap_rb"] else pixels
    return (ordered * style["scale"] - style["mean"]) / style["std"]


def placement(source, size, fit, short_side):
    """The resized (height, width), and where its corner goes."""
    ratios = [Fraction(out, side) for out, side in zip(size, source, strict=True)]
    if fit == "stretch":
        return size, (0, 0)
    if fit == "center_crop":
        ratio = Fraction(short_side, min(source)) if short_side else max(ratios)
    else:
        ratio = min(*ratios, 1) if fit == "pad" else min(ratios)
    shape = [max(1, (round if fit == "letterbox" else int)(side * ratio)) for side in source]
    spare = np.subtract(size, shape) * (fit not in ("letterbox_top_left", "pad"))
    return shape, [gap // 2 if gap > 0 else round(gap / 2) for gap in spare.tolist()]


@pytest.mark.usefixtures("every_isa")
@given(st.lists(images, min_size=1, max_size=3), sides, sides, fits, styles, st.data())
def test_prepared_images_match_the_reference(batch, height, width, fit, style, data):
    short_side = data.draw(st.just(0) | sides) if fit == "center_crop" else 0
    layout = data.draw(st.sampled_from(["NCHW", "NHWC"]))
    attrs = {"size": [height, width], "fit": fit, "short_side": short_side, "layout": layout}
    result = run("prepare_image", {"Image": batch}, attrs | style | {"pad_value": 7})
    outs = result["Out"].data.transpose((0, 2, 3, 1) if layout == "NCHW" else (0, 1, 2, 3))
    for image, out, transform in zip(batch, outs, result["Transform"].data, strict=True):
        h, w = image.shape[:2]
        (rows, columns), (top, left) = placement((h, w), (height, width), fit, short_side)
        pixels = resized(image, rows, columns, style["sampling"])
        padded = np.pad(pixels, [(height, height), (width, width), (0, 0)], constant_values=7)
        want = padded[height - top :, width - left :][:height, :width]
        np.testing.assert_allclose(out, normalised(want, style), atol=1e-5)
        np.testing.assert_allclose(transform, [columns / w, rows / h, left, top, w, h], rtol=1e-7)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize(
    ("shape", "size", "sampling"),
    [
        ((90, 70, 3), [150, 301], "bilinear"),
        ((300, 40, 3), [70, 700], "bicubic"),
        ((130, 5, 3), [2, 3000], "antialias"),  # More taps than the ring has rows.
        ((2, 3000), [3, 2], "bicubic"),
    ],
)
def test_large_and_lopsided_resizes_on_workers(shape, size, sampling):
    image, attrs = guarded(noise(*shape)), {"size": size, "sampling": sampling, **RAW}
    out = run_on_workers(3, "prepare_image", {"Image": image}, attrs)["Out"].data
    np.testing.assert_allclose(out[0], resized(image, *size, sampling), atol=1e-3)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize(("channels", "dtype"), [(1, "float32"), (1, "uint8"), (3, "uint8")])
@given(st.lists(images, min_size=1, max_size=2), sides, sides, st.data())
def test_luma_and_uint8_match_the_reference(channels, dtype, batch, height, width, data):
    layout = data.draw(st.sampled_from(["NCHW", "NHWC"]))
    # These levels take values past both ends of uint8.
    levels = {"scale": 1.0, "mean": [40.0, 0.0, -9.0][:channels], "std": [0.7]}
    style = data.draw(styles) | levels
    attrs = {"size": [height, width], "fit": "letterbox", "layout": layout, "pad_value": 77}
    form = {"channels": channels, "dtype": dtype}
    outs = run("prepare_image", {"Image": batch}, attrs | style | form)["Out"].data
    assert outs.dtype == dtype
    outs = outs.transpose(0, 2, 3, 1) if layout == "NCHW" else outs
    for image, out in zip(batch, outs, strict=True):
        (rows, columns), (top, left) = placement(image.shape[:2], (height, width), "letterbox", 0)
        want = np.full((height, width, 3), 77.0)
        pixels = resized(image, rows, columns, style["sampling"])
        want[top : top + rows, left : left + columns] = pixels
        want = normalised(want, style)
        if channels == 1:
            want = want @ [[0.299], [0.587], [0.114]]
        assert out.shape == want.shape
        if dtype == "uint8":
            np.testing.assert_allclose(out, want.clip(0, 255), atol=0.5 + 1e-3)
        else:
            np.testing.assert_allclose(out, want, atol=1e-3)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("channels", [1, 3])
def test_uint8_holds_the_plain_pixels_by_default(channels):
    image = noise(200, 301, channels)
    attrs = {"size": [200, 301], "layout": "NHWC", "channels": channels, "dtype": "uint8"}
    out = run_on_workers(3, "prepare_image", {"Image": image}, attrs)["Out"].data
    np.testing.assert_array_equal(out, image[None], strict=True)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_tensor_of_rank_four_is_a_batch(count):
    batch, other = noise(count, 5, 7, 3), noise(4, 2)
    alone = run("prepare_image", {"Image": batch}, {"size": [3, 4]})
    assert alone["Out"].data.shape == (count, 3, 3, 4)
    assert alone["Transform"].data.shape == (count, 6)
    mixed = run("prepare_image", {"Image": [batch, other]}, {"size": [3, 4]})
    apart = run("prepare_image", {"Image": [*batch, other]}, {"size": [3, 4]})
    np.testing.assert_array_equal(mixed["Out"].data, apart["Out"].data)


@pytest.mark.parametrize(("source", "step"), [([33, 65], 8), ([50, 90], 10)])
def test_the_transform_refers_to_the_source_size(source, step):
    """Each pixel holds the source's x at its centre, and so must each pixel of the output."""
    ramp = np.tile((np.arange(9) + 0.5) * step, (5, 1)).astype(np.uint8)
    attrs = {"size": [6, 6], "fit": "letterbox", **RAW}
    result = run("prepare_image", {"Image": ramp, "SourceSize": [source]}, attrs)
    want = [6 / source[1], 3 / source[0], 0, 1, source[1], source[0]]
    np.testing.assert_allclose(result["Transform"].data, [want], rtol=1e-7)
    np.testing.assert_allclose(result["Out"].data[0, 2, :, 0], (np.arange(6) + 0.5) / want[0], 1e-6)


corner = st.integers(-20, 120).map(lambda quarters: quarters / 4)
extent = st.integers(-4, 160).map(lambda quarters: quarters / 4)
boxes = st.builds(lambda x, y, w, h: [x, y, x + w, y + h], corner, corner, extent, extent)


@pytest.mark.usefixtures("every_isa")
@given(
    st.lists(st.tuples(images, st.lists(boxes, max_size=4)), min_size=1, max_size=3),
    st.sampled_from([48, 1, 5, 16, 21]),
    st.sampled_from([100, 9]),
    st.sampled_from([0, 2]),
    styles,
)
def test_cut_outs_match_the_reference(batch, height, max_width, extra, style):
    by_image = np.cumsum([0, *(len(found) for _, found in batch)])
    pairs = [(image, box) for image, found in batch for box in found]
    rows = np.array([[9] * extra + box for _, box in pairs], np.float32).reshape(-1, 4 + extra)
    inputs = {"Image": [image for image, _ in batch], "Boxes": Tensor(rows, lod=[by_image])}
    out = run("crop_boxes", inputs, {"height": height, "max_width": max_width, **style})["Out"]
    np.testing.assert_array_equal(out.lod[0], by_image)
    pieces = [out.data[start:end] for start, end in zip(out.lod[1], out.lod[1][1:], strict=False)]
    for (image, (x1, y1, x2, y2)), piece in zip(pairs, pieces, strict=True):
        left, top, right, bottom = np.maximum(0, [x1 // 1, y1 // 1, -(-x2 // 1), -(-y2 // 1)])
        cut = image[int(top) : int(bottom), int(left) : int(right)]
        if x2 <= x1 or y2 <= y1 or cut.size == 0:
            assert len(piece) == 0
            continue
        width = min(max_width, math.ceil(height * cut.shape[1] / cut.shape[0]))
        want = normalised(resized(cut, height, width, style["sampling"]), style)
        np.testing.assert_allclose(piece, want.transpose(1, 2, 0), atol=1e-5)


def test_boxes_that_are_not_finite_on_workers():
    image, inf = guarded(noise(10, 100, 3)), np.inf
    rows = [[np.nan, 0, 5, 5], [-inf, -inf, inf, inf], [inf, 0, inf, 5], [-3e38, 0, 3e38, 3e38]]
    inputs = {"Image": image, "Boxes": np.float32(rows)}
    out = run_on_workers(3, "crop_boxes", inputs, {"scale": 1.0})["Out"]
    assert [level.tolist() for level in out.lod] == [[0, 4], [0, 0, 480, 480, 960]]
    whole = resized(image, 48, 480, "bilinear").transpose(1, 2, 0)
    np.testing.assert_allclose(out.data, np.concatenate([whole, whole]), atol=1e-3)


def test_no_images_give_no_cut_outs():
    out = run("crop_boxes", {"Image": noise(0, 4, 4, 3), "Boxes": np.zeros((0, 4))})["Out"]
    assert out.data.shape == (0, 3, 48)
    assert [level.tolist() for level in out.lod] == [[0], [0]]


@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        ({"Image": noise(3, 8, 8)}, {}, "Image[0] has shape [3, 8, 8], but must have 1, 3 or 4"),
        ({"Image": [noise(2, 2), noise(0, 2)]}, {}, "Image[1] has shape [0, 2]"),
        ({"Image": noise(1, 65537)}, {}, "a width from 1 to 65536"),
        ({"Image": np.full((2, 2), 0.5)}, {}, "uint8"),
        ({"SourceSize": [[4, 4], [4, 4]]}, {}, "SourceSize has shape [2, 2], but must be [1, 2]"),
        ({"SourceSize": [[4, 0]]}, {}, "SourceSize[0] = [4, 0]"),
        ({}, {"size": [4]}, "size has 1 entries"),
        ({}, {"size": [4, 0]}, "size[1] = 0"),
        ({}, {"short_side": 4}, "short_side = 4, but needs fit = 'center_crop'"),
        ({}, {"mean": [0, 0]}, "mean has 2 entries"),
        ({}, {"channels": 2}, "channels = 2, but must be 1 or 3"),
        ({}, {"channels": 1, "std": [1, 2, 3]}, "std has 3 entries, but must have 1, as channels"),
        ({}, {"std": [1, 0, 1]}, "std[1] = 0"),
        ({}, {"scale": 1e38}, "must give finite float32 values"),
    ],
)
def test_a_bad_preparation_is_refused(inputs, attrs, message):
    with pytest.raises(InvalidArgumentError, match=r"^prepare_image: ") as refusal:
        run("prepare_image", {"Image": noise(2, 2), **inputs}, {"size": [4, 4], **attrs})
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.zeros((1, 5)), r"Boxes has shape \[1, 5\]"),
        (np.zeros((1, 4)), r"no LoD, but needs one sequence per image \(2\)"),
        (Tensor(np.zeros((1, 4)), lod=[[0, 0, 1, 1]]), "Boxes has 3 sequences"),
    ],
)
def test_bad_boxes_are_refused(rows, message):
    with pytest.raises(InvalidArgumentError, match=message):
        run("crop_boxes", {"Image": noise(2, 4, 4, 3), "Boxes": rows})


def test_a_small_request_cannot_ask_for_gigabytes():
    with pytest.raises(TooLargeError):
        run("prepare_image", {"Image": noise(1, 1)}, {"size": [65536, 65536]})
    huge = {"height": 65536, "max_width": 65536}
    with pytest.raises(TooLargeError):
        run("crop_boxes", {"Image": noise(1, 1), "Boxes": [[0, 0, 1, 1]]}, huge)
