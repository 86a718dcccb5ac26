"""The ready-made detector through a real server. The expected results are model-labelled."""

import io

import numpy as np
import pytest
from PIL import Image

import lodserve
from lodserve import Client
from lodserve_kernels import run
from support.detect import PHOTOS, install_detect
from support.server import Server


@pytest.fixture(scope="module")
def detect(tmp_path_factory, workloads):
    pipelines = tmp_path_factory.mktemp("pipelines")
    install_detect(pipelines, workloads)
    with Server("--pipelines", pipelines) as server, Client(server.address) as client:
        yield lambda images, **attrs: client.run("detect", {"Image": images}, attrs, timeout=100)
        assert "Warning" not in server.output()


@pytest.fixture(scope="module")
def photos(workloads):
    return [(workloads / name).read_bytes() for name in PHOTOS]


def test_a_request_picks_by_class_and_zone(detect, photos):
    assert detect(photos, classes=["cat", "cup"])["Labels"].data.tolist() == ["cat", "cup"]
    rows = detect(photos[2])["Out"].data
    middle = float(np.median(rows[:, 3] + rows[:, 5]) / 2)
    above = detect(photos[2], zone=[0, 0, 600, 0, 600, middle, 0, middle])["Out"].data
    assert 0 < len(above) < len(rows)
    np.testing.assert_array_equal(above, rows[rows[:, 3] + rows[:, 5] <= 2 * middle])


def test_it_finds_the_reference_objects(detect, photos):
    found = detect(photos)
    assert [names.tolist() for names in found["Labels"].sequences()] == [
        ["person"],
        ["cat"],
        ["cup", "diningtable", "bowl", "bowl"],
    ]
    scores = [0.809, 0.830, 0.783, 0.647, 0.595, 0.541]
    np.testing.assert_allclose(found["Out"].data[:, 1], scores, atol=6e-4)


def test_a_request_sets_the_limits_and_gets_source_pixels(detect, photos, workloads):
    limits = {"score_threshold": 0.3, "post_threshold": 0.25, "keep_top_k": 5}
    with np.load(workloads / "detect_coco80.npz") as data:
        inputs, sizes = {slot: data[slot] for slot in ("BBoxes", "Scores")}, data["ImageHW"]
    wanted = run("matrix_nms", inputs, {**limits, "nms_top_k": 1000, "background_label": -1})["Out"]
    found = detect(photos, **limits)["Out"]
    assert len(found.data) > 6
    for got, want, (h, w) in zip(found.sequences(), wanted.sequences(), sizes, strict=True):
        np.testing.assert_allclose(got[:, :2], want[:, :2], atol=1e-4)
        np.testing.assert_allclose(got[:, 2:], want[:, 2:].clip(0, 1) * [w, h, w, h], atol=0.05)


def test_a_large_photo_has_boxes_in_its_own_pixels(detect, photos):
    large, cat = io.BytesIO(), Image.open(io.BytesIO(photos[1]))
    cat.resize((cat.width * 5, cat.height * 5)).save(large, "JPEG", quality=95)
    small, big = detect([photos[1], large.getvalue()])["Out"].sequences()
    assert big[0, 0] == small[0, 0]
    np.testing.assert_allclose(big[0, 2:] / 5, small[0, 2:], atol=5)


def test_damaged_metadata_is_ignored_in_silence(detect, photos):
    exif = b"\xff\xe1\x00\x12Exif\0\0II*\0\x08\0\0\0\x09\0"
    assert detect(photos[1][:2] + exif + photos[1][2:])["Labels"].data.tolist() == ["cat"]


def test_an_empty_batch(detect):
    for nothing in ([], np.zeros((0, 8, 8, 3), np.uint8)):
        found = detect(nothing)["Out"]
        assert (found.data.shape, found.sequences()) == ((0, 6), [])


def test_an_error_says_which_image(detect, photos):
    with pytest.raises(lodserve.InvalidArgumentError, match=r"detect.*Image\[1\] is a truncated"):
        detect([photos[0], photos[1][:5000]])
