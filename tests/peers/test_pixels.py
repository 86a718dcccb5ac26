"""Resizing against OpenCV and Pillow themselves."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lodserve_kernels import run
from support.pixels import FORMATS, YUV, frame_of, noise

FILTERS = {"antialias": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))
# Pillow rounds after each pass, and bicubic weights can magnify the first error by 1.25.
PILLOW_ROUNDING = 0.5 * 1.25 + 0.5


def prepared(image, size, **attrs):
    attrs |= {"size": list(size), "scale": 1.0, "layout": "NHWC"}
    return run("prepare_image", {"Image": image}, attrs)["Out"].data[0]


@given(sizes, sizes)
def test_bilinear_is_opencvs(source, size):
    image = noise(*source, 3)
    # OpenCV keeps positions as float32, which moves a value by up to 255 times their error.
    want = cv2.resize(image.astype(np.float32), size[::-1], interpolation=cv2.INTER_LINEAR)
    np.testing.assert_allclose(prepared(image, size), want, atol=5e-3)


@pytest.mark.parametrize("sampling", FILTERS)
@given(sizes, sizes)
def test_the_other_samplings_are_pillows(sampling, source, size):
    image = noise(*source, 3)
    # Pillow 13 resizes some shapes down first, which shows where the first pass is clamped.
    across = Image.fromarray(image).resize((size[1], source[0]), FILTERS[sampling])
    want = across.resize(size[::-1], FILTERS[sampling])
    np.testing.assert_allclose(prepared(image, size, sampling=sampling), want, atol=PILLOW_ROUNDING)


@pytest.mark.parametrize(
    ("name", "width", "left"), [("astronaut", 235, 6), ("chelsea", 353, 64), ("coffee", 352, 64)]
)
def test_a_classifiers_centre_crop(workloads, name, width, left):
    with Image.open(workloads / f"{name}.jpg") as photo:
        want = photo.resize((width, 235), FILTERS["bicubic"]).crop((left, 6, left + 224, 230))
        attrs = {"fit": "center_crop", "short_side": 235, "sampling": "bicubic"}
        got = prepared(np.asarray(photo), (224, 224), **attrs)
    np.testing.assert_allclose(got, want, atol=PILLOW_ROUNDING)


def test_a_cut_out_is_a_recognisers_input():
    page = noise(60, 90, 3)
    attrs = {"swap_rb": True, "scale": 1 / 127.5, "mean": [1.0]}
    out = run("crop_boxes", {"Image": page, "Boxes": [[2.5, 8.9, 79.1, 37.2]]}, attrs)["Out"]
    cut = page[8:38, 2:80].astype(np.float32)
    want = cv2.dnn.blobFromImage(cut, 1 / 127.5, (125, 48), (127.5,) * 3, swapRB=True)
    np.testing.assert_allclose(np.moveaxis(out.data, 0, -1), want[0], atol=5e-3 / 127.5)


@pytest.mark.parametrize("name", FORMATS[1:])
def test_each_pixel_format_is_opencvs(name):
    frame = frame_of(name, 94, 122)
    code = f"COLOR_YUV2RGB_{name}" if name in YUV else f"COLOR_{name}2RGB"
    want = cv2.cvtColor(frame, getattr(cv2, code.upper()))
    # OpenCV's YUV matrix has three decimals, so a few values round the other way.
    errors = abs(prepared(frame, (94, 122), pixel_format=name) - want)
    assert errors.max() <= (name in YUV)
    assert errors.mean() < 0.05
