"""Image inputs: formats, orientation, frames, limits and reduced-size decoding."""

import base64
import dataclasses
import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from lodserve import InvalidArgumentError, TooLargeError
from lodserve_server.pipelines.image_decoding import EncodedImage
from support.images import GREY, HEIC, RGB, RGBA, blended, encoded
from support.pipelines import RESOURCES, load, write_pipeline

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


def preparing(folder, size="[6, 6]", reduce="true", more="", resources=RESOURCES):
    text = PREPARE % (reduce, size) + more
    return load(write_pipeline(folder, text, steps_py=STEPS), resources)


WEB_SAFE = RGB // 51 * 51
FILES = {
    "JPEG": (encoded(RGB, "JPEG", quality=98), RGB, 8),
    "progressive": (encoded(RGB, "JPEG", quality=98, progressive=True), RGB, 8),
    "grey JPEG": (encoded(RGB[..., 0], "JPEG", quality=98), GREY, 2),
    "CMYK": (encoded(RGB, "JPEG", "CMYK", quality=98), RGB, 8),
    "alpha": (encoded(RGBA, "PNG"), blended(RGB), 0),
    "grey and alpha": (encoded(RGBA[..., ::3], "PNG"), blended(GREY), 0),
    "palette": (
        encoded(
            WEB_SAFE,
            "PNG",
            "P",
        ),
        WEB_SAFE,
        0,
    ),
    "colour key": (encoded(GREY, "PNG", transparency=(8, 8, 8)), np.where(GREY == 8, 255, GREY), 0),
    "16-bit key": (
        encoded(RGB[..., 0] * np.uint16(257), "PNG", transparency=8 * 257),
        np.where(GREY == 8, 255, GREY),
        0,
    ),
    "16-bit": (encoded(RGB[..., 0].astype(np.uint16) * 257, "PNG"), GREY, 0),
    "1-bit": (encoded(RGB[..., 0] > 99, "PNG"), (GREY > 99) * 255, 0),
    "WebP": (encoded(RGBA, "WebP", lossless=True, exact=True), blended(RGB), 0),
    "BMP": (encoded(RGB, "BMP"), RGB, 0),
    "AVIF": (encoded(RGBA, "AVIF", quality=100, subsampling="4:4:4"), blended(RGB), 3),
    "GIF": (encoded(RGB[..., 0], "GIF", transparency=8), np.where(GREY == 8, 255, GREY), 0),
    "TIFF": (encoded(RGBA, "TIFF", compression="tiff_lzw"), blended(RGB), 0),
    "CMYK TIFF": (encoded(RGB, "TIFF", "CMYK"), RGB, 0),
    "big-endian TIFF": (encoded((RGB[..., 0] * np.uint16(257)).astype(">u2"), "TIFF"), GREY, 0),
    "32-bit TIFF": (encoded(RGB[..., 0] * np.int32(257), "TIFF"), GREY, 0),
    "float TIFF": (encoded(RGB[..., 0] / np.float32(255), "TIFF"), GREY, 0),
}


@pytest.mark.parametrize("rgbx", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_formats(name, rgbx):
    data, wanted, loss = FILES[name]
    pixels, size = EncodedImage(data, name).decode(rgbx=rgbx)
    assert (size, pixels.shape, pixels.dtype) == ((48, 64), (48, 64, 3 + rgbx), np.uint8)
    np.testing.assert_allclose(pixels[..., :3].astype(int), wanted, atol=loss)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP", "AVIF", "TIFF"])
def test_images_come_upright(kind, monkeypatch):
    monkeypatch.setattr("lodserve_server.pipelines.image_decoding._BAND_PIXELS", 64 * 20)
    for orientation in range(1, 10):
        data = encoded(RGB, kind, orientation=orientation)
        wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        pixels, size = EncodedImage(data, "it").decode(rgbx=True)
        assert size == wanted.shape[:2]
        np.testing.assert_array_equal(pixels[..., :3], wanted)


def test_heic_is_decoded_if_its_package_is_installed(monkeypatch):
    data = (HEIC / "turned.heic").read_bytes()
    for file in (data, data.replace(b"MM\0*", b"what")):
        pixels, size = EncodedImage(file, "it").decode()
        assert size == (64, 48)
        np.testing.assert_allclose(pixels.astype(int), np.rot90(RGB, -1), atol=4)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(InvalidArgumentError, match=r"it is a HEIC image.*pi-heif"):
        EncodedImage(data, "it")


@pytest.mark.parametrize(
    ("background", "wanted"),
    [('"black"', blended(RGB, 0)), ("[9, 0, 200]", blended(RGB, [9, 0, 200])), ('"none"', RGB)],
)
def test_the_background_can_be_chosen(tmp_path, background, wanted):
    call = preparing(tmp_path, "[48, 64]", f"true, background = {background}")
    out = call({"Image": [FILES["alpha"][0], RGBA]})["Out"].data.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(out, [wanted, RGB])


@pytest.mark.parametrize("background", ['"pink"', "[1, 2]", "[0, 0, 256]", "true"])
def test_a_bad_background_is_refused(tmp_path, background):
    with pytest.raises(InvalidArgumentError, match=r'background = .*, but must be "white"'):
        preparing(tmp_path, reduce=f"true, background = {background}")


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
    np.testing.assert_array_equal(call({"Image": FILES["alpha"][0]})["Stack"].data, [blended(RGB)])
    alone = preparing(tmp_path)({"Image": sent})["Out"].data
    np.testing.assert_allclose(alone, call({"Image": sent})["Out"].data, atol=1e-3)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"", "is empty, but must be a JPEG, PNG, WebP, AVIF, HEIC, TIFF, GIF or BMP file$"),
        (b"<html>", "is an HTML or XML document"),
        (b'<?xml version="1.0"?>\n<svg/>', "is an SVG drawing"),
        (b"%PDF-1.7\n%\xe2", "is a PDF document"),
        (np.frombuffer(b"%PDF-1.7", np.uint8)[None], "is a PDF document"),
        (b"\xff\x0a\xfa\x7f", "is a JPEG XL image"),
        (b"\0\0\0\x20ftypisom", "is a video"),
        (encoded(RGB, "JPEG2000"), "is a JPEG 2000 image"),
        (encoded(RGB, "PPM"), "is a Netpbm image"),
        (base64.b64encode(FILES["BMP"][0]), "is base64 text"),
        (b"data:image/png;base64,iVBOR", "is a data URL"),
        (b"photos/cat.jpg", "is a path"),
        (b"\x01\x02\x03", "is of no known format, but must be [\\w ,]+$"),
        (encoded(np.float32([[-3, 1]]), "TIFF"), "is a .*samples range from -3 to 1"),
        *[(FILES[name][0][:20], "is a truncated") for name in ("JPEG", "alpha", "WebP", "BMP")],
        *[
            (data[: len(data) * 3 // 4], "is a truncated")
            for data in (file[0] for file in FILES.values())
        ],
        (RGB[..., :2], r"has shape \[48, 64, 2\]"),
        (RGB[:0], r"has shape \[0, 64, 3\]"),
        (RGB[0, 0], r"is of no known format.*or a frame of shape \[H, W\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_says_which_image(tmp_path, bad, message):
    good = FILES["JPEG"][0] if isinstance(bad, bytes) else RGB
    with pytest.raises(InvalidArgumentError, match=rf"Image\[1\] {message}"):
        preparing(tmp_path)({"Image": [good, bad]})


def test_a_damaged_tiff_prints_nothing(capfd):
    data = encoded(RGB, "TIFF", compression="tiff_adobe_deflate")
    with pytest.raises(InvalidArgumentError, match=r"damaged.*TIFF"):
        EncodedImage(data[:8] + bytes(20) + data[28:], "it").decode()
    assert capfd.readouterr() == ("", "")


def test_the_limits_are_for_the_whole_call_and_come_before_decoding(tmp_path):
    resources = dataclasses.replace(RESOURCES, max_image_pixels=2 * 48 * 64)
    call, whole = preparing(tmp_path, resources=resources), FILES["BMP"][0]
    assert len(call({"Image": [whole, whole]})["Out"].data) == 2
    with pytest.raises(TooLargeError, match=r"Image\[2\] is 64x48.* 9,216 pixels.* 6,144"):
        call({"Image": [whole[:99]] * 3})
    with pytest.raises(TooLargeError, match="4096 images"):
        call({"Image": np.zeros((4097, 1, 1, 3), np.uint8)})
