"""`ocr` and `layout`, on scikit-image's scanned page."""

import json

import numpy as np
import pytest

from lodserve import InvalidArgumentError, Tensor
from support.pages import scanned_page

BOXES = [[2.0, 8, 296, 38], [2, 46, 380, 67]]
LINES = ["Region-based segmentation", "Let us first determine markers of the coins and the"]


@pytest.fixture(scope="module")
def client(serve):
    return serve("ocr", "layout")


@pytest.fixture(scope="module")
def page(cache):
    return scanned_page(cache).read_bytes()


def test_ocr_reads_the_lines(client, page):
    out = client.run("ocr", {"Image": page, "Boxes": BOXES})
    assert out["Text"].data.tolist() == LINES
    np.testing.assert_allclose(out["Confidence"].data, [0.99996, 0.985], atol=5e-4)


def test_ocr_has_the_reference_characters(fetched, workloads):
    labels = json.loads((fetched("ocr") / "labels.json").read_text("utf-8"))
    assert labels[1:] == np.load(workloads / "ocr_logits.npz")["Charset"][1:].tolist()


def test_ocr_keeps_each_box_with_its_image(client, page):
    outside, sliver = [900, 900, 950, 950], [0, 0, 1, 191]
    boxes = Tensor([BOXES[1], outside, sliver, BOXES[0]], lod=[[0, 3, 3, 4]])
    out = client.run("ocr", {"Image": [page] * 3, "Boxes": boxes})
    assert out["Text"].data[[0, 1, 3]].tolist() == [LINES[1], "", LINES[0]]
    assert out["Confidence"].data[1] == 0
    assert out["Text"].lod[0].tolist() == out["Confidence"].lod[0].tolist() == [0, 3, 3, 4]


def test_ocr_of_no_boxes_is_empty(client, page):
    out = client.run("ocr", {"Image": page, "Boxes": np.zeros((0, 4), np.float32)})
    assert out["Text"].data.shape == out["Confidence"].data.shape == (0,)


def test_ocr_refuses_boxes_of_another_shape(client, page):
    with pytest.raises(InvalidArgumentError, match="Boxes"):
        client.run("ocr", {"Image": page, "Boxes": [[1.0, 2, 3]]})


def test_layout_finds_the_reference_regions(client, page, workloads):
    reference = np.load(workloads / "detect_picodet_layout.npz")
    heads = {"BBoxes": reference["BBoxes"][:1], "Scores": reference["Scores"][:1]}
    limits = {"nms_top_k": 1000, "keep_top_k": 100, "background_label": -1, "normalized": False}
    thresholds = {"score_threshold": 0.5, "post_threshold": 0.5}
    expected = client.run("matrix_nms", heads, limits | thresholds)["Out"].data
    size = np.tile(reference["ImageHW"][0, ::-1], 2)
    boxes = np.clip(expected[:, 2:] * size / [608, 800, 608, 800], 0, size)

    out = client.run("layout", {"Image": [page, page]})
    assert out["Out"].lod[0].tolist() == [0, 2, 4]
    for rows, labels in zip(out["Out"].sequences(), out["Labels"].sequences(), strict=True):
        assert labels.tolist() == reference["Labels"][expected[:, 0].astype(int)].tolist()
        assert (labels[0], rows[0, 1]) == ("title", pytest.approx(0.631, abs=5e-4))
        np.testing.assert_allclose(rows[:, :2], expected[:, :2], atol=1e-4)
        np.testing.assert_allclose(rows[:, 2:], boxes, atol=0.01)


def test_layout_takes_limits_from_the_request(client, page):
    assert len(client.run("layout", {"Image": page}, {"keep_top_k": 1})["Out"].data) == 1
    assert len(client.run("layout", {"Image": page}, {"score_threshold": 0.9})["Out"].data) == 0
