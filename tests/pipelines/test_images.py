"""Image inputs: formats, orientation, frames, limits and reduced-size decoding."""

import dataclasses
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from lodserve import InvalidArgumentError, TooLargeError
from lodserve_server.pipelines.image_decoding import EncodedImage
from support.pipelines import RESOURCES, load, write_pipeline

Y, X = np.mgrid[:48, :64]
RGB = np.dstack([X * 4, Y * 5, 255 - X - Y]).astype(np.uint8)
GREY = RGB[..., :1].repeat(3, axis=2)
RGBA = np.dstack([RGB, X.astype(np.uint8)])

PREPARE = """
[inputs]
Image = { type = "image", reduce = %s }
[attrs]
size = [6, 6]
[steps.prepare]
op = "prepare_image"
Image = "Image"
size = %s
scale = 1.0
[outputs]
Out = "prepare"
Transform = "prepare.Transform"
"""
STACK = """
[steps.stack]
python = "steps.py:stack"
inputs = { images = "Image" }
"""
STEPS = "import numpy\ndef stack(images): return numpy.stack([i.data for i in images])"


def encoded(pixels, kind, mode=None, orientation=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    (image.convert(mode, dither=Image.Dither.NONE) if mode else image).save(file, kind, **options)
    return file.getvalue()


def preparing(folder, size="[6, 6]", reduce="true", more="", resources=RESOURCES):
    text = PREPARE % (reduce, size) + more
    return load(write_pipeline(folder, text, steps_py=STEPS), resources)


WEB_SAFE = RGB // 51 * 51
FILES = {
    "JPEG": (encoded(RGB, "JPEG", quality=98), RGB, 8),
    "progressive": (encoded(RGB, "JPEG", quality=98, progressive=True), RGB, 8),
    "grey JPEG": (encoded(RGB[..., 0], "JPEG", quality=98), GREY, 2),
    "CMYK": (encoded(RGB, "JPEG", "CMYK", quality=98), RGB, 8),
    "alpha": (encoded(RGBA, "PNG"), RGB, 0),
    "grey and alpha": (encoded(RGBA[..., ::3], "PNG"), GREY, 0),
    "palette": (encoded(WEB_SAFE, "PNG", "P", transparency=bytes(range(99))), WEB_SAFE, 0),
    "16-bit": (encoded(RGB[..., 0].astype(np.uint16) * 257, "PNG"), GREY, 0),
    "1-bit": (encoded(RGB[..., 0] > 99, "PNG"), (GREY > 99) * 255, 0),
    "WebP": (encoded(RGBA, "WebP", lossless=True, exact=True), RGB, 0),
    "BMP": (encoded(RGB, "BMP"), RGB, 0),
}


@pytest.mark.parametrize("rgbx", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_formats(name, rgbx):
    data, wanted, loss = FILES[name]
    pixels, size = EncodedImage(data, name).decode(rgbx=rgbx)
    assert (size, pixels.shape, pixels.dtype) == ((48, 64), (48, 64, 3 + rgbx), np.uint8)
    np.testing.assert_allclose(pixels[..., :3].astype(int), wanted, atol=loss)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP"])
def test_images_come_upright(kind):
    for orientation in range(1, 10):
        data = encoded(RGB, kind, orientation=orientation)
        wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        pixels, size = EncodedImage(data, "it").decode(rgbx=True)
        assert size == wanted.shape[:2]
        np.testing.assert_array_equal(pixels[..., :3], wanted)


@pytest.mark.parametrize(
    ("width", "orientation", "at_least", "shape"),
    [
        (64, 1, (6, 8), (6, 8)),
        (64, 1, (6, 9), (12, 16)),
        (64, 1, (25, 1), (48, 64)),
        (64, 6, (8, 6), (8, 6)),
        (61, 1, (6, 6), (6, 8)),
        (62, 2, (6, 6), (24, 31)),
    ],
)
def test_a_jpeg_is_reduced_no_further_than_asked(width, orientation, at_least, shape):
    data = encoded(RGB[:, :width], "JPEG", orientation=orientation)
    assert EncodedImage(data, "it").decode(at_least)[0].shape == (*shape, 3)


def test_reducing_keeps_the_transform_and_needs_a_fixed_size(tmp_path):
    inputs = {"Image": [FILES["JPEG"][0], encoded(RGB, "JPEG", orientation=6), FILES["BMP"][0]]}
    full = preparing(tmp_path, reduce="false")(inputs)
    reduced = preparing(tmp_path)(inputs)
    np.testing.assert_array_equal(reduced["Transform"].data, full["Transform"].data)
    assert 0 < np.abs(reduced["Out"].data - full["Out"].data).mean() < 4
    for other in (preparing(tmp_path, size='"$size"'), preparing(tmp_path, more=STACK)):
        np.testing.assert_array_equal(
            other({"Image": inputs["Image"][:1]})["Out"].data, full["Out"].data[:1]
        )


def test_a_python_step_gets_rgb_whatever_was_sent(tmp_path):
    call = preparing(tmp_path, more='Stack = "stack"' + STACK)
    sent = [RGB, RGBA, RGB[..., 0], RGB[..., :1], np.stack([RGB, GREY])]
    wanted = [RGB, RGB, GREY, GREY, RGB, GREY]
    np.testing.assert_array_equal(call({"Image": sent})["Stack"].data, wanted)
    np.testing.assert_array_equal(call({"Image": FILES["alpha"][0]})["Stack"].data, [RGB])
    alone = preparing(tmp_path)({"Image": sent})["Out"].data
    np.testing.assert_allclose(alone, call({"Image": sent})["Out"].data, atol=1e-3)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"", "is not a JPEG, PNG, WebP or BMP image: it is empty"),
        (b"<html>", "is not a JPEG.*<html>"),
        (encoded(RGB, "GIF"), "is not a JPEG"),
        (encoded(RGB, "TIFF"), "is not a JPEG"),
        *[(FILES[name][0][:20], "is a truncated") for name in ("JPEG", "alpha", "WebP", "BMP")],
        *[
            (data[: len(data) * 3 // 4], "is a truncated")
            for data in (FILES[n][0] for n in ("JPEG", "progressive", "alpha", "WebP", "BMP"))
        ],
        (RGB[..., :2], r"has shape \[48, 64, 2\]"),
        (RGB[:0], r"has shape \[0, 64, 3\]"),
        (RGB[0, 0], "has shape.*as bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_says_which_image(tmp_path, bad, message):
    good = FILES["JPEG"][0] if isinstance(bad, bytes) else RGB
    with pytest.raises(InvalidArgumentError, match=rf"Image\[1\] {message}"):
        preparing(tmp_path)({"Image": [good, bad]})


def test_the_limits_are_for_the_whole_call_and_come_before_decoding(tmp_path):
    resources = dataclasses.replace(RESOURCES, max_image_pixels=2 * 48 * 64)
    call, whole = preparing(tmp_path, resources=resources), FILES["BMP"][0]
    assert len(call({"Image": [whole, whole]})["Out"].data) == 2
    with pytest.raises(TooLargeError, match=r"Image\[2\] is 64x48.* 9,216 pixels.* 6,144"):
        call({"Image": [whole[:99]] * 3})
    with pytest.raises(TooLargeError, match="4096 images"):
        call({"Image": np.zeros((4097, 1, 1, 3), np.uint8)})
