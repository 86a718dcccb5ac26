"""Real model outputs through a real server. The expected results are model-labelled."""

import numpy as np
import pytest

from lodserve import Tensor


def detect(client, workloads, name, **attrs):
    with np.load(workloads / f"{name}.npz") as data:
        inputs, labels = {slot: data[slot] for slot in ("BBoxes", "Scores")}, data["Labels"]
    limits = {"score_threshold": 0.5, "post_threshold": 0.5, "nms_top_k": 1000, "keep_top_k": 100}
    out = client.run("matrix_nms", inputs, {**limits, "background_label": -1, **attrs})
    return [
        [(labels[int(row[0])], round(float(row[1]), 3)) for row in image]
        for image in out["Out"].sequences()
    ]


def test_object_detector(client, workloads):
    assert detect(client, workloads, "detect_coco80") == [
        [("person", 0.809)],
        [("cat", 0.830)],
        [("cup", 0.783), ("diningtable", 0.647), ("bowl", 0.595), ("bowl", 0.541)],
    ]


def test_layout_detector(client, workloads):
    pages = detect(client, workloads, "detect_picodet_layout", normalized=False)
    assert [(len(page), page[0]) for page in pages] == [
        (2, ("title", 0.631)),
        (12, ("text", 0.982)),
    ]


def test_face_detector(client, workloads):
    photos = detect(client, workloads, "detect_face", background_label=0)
    assert [len(photo) for photo in photos] == [1, 2, 0]


def test_classifier(client, workloads):
    with np.load(workloads / "classify_logits.npz") as data:
        _, cat, coffee = client.run("softmax", {"X": data["Logits"]})["Out"].data
    assert (cat.argmax(), cat.max()) == (285, pytest.approx(0.9684, abs=5e-5))
    assert (coffee.argmax(), coffee.max()) == (967, pytest.approx(0.9986, abs=5e-5))


@pytest.mark.parametrize(
    ("query", "count", "best", "probability"),
    [
        (0, 20, "shutil.rmtree", pytest.approx(0.894, abs=5e-4)),
        (6, 16, "functools.lru_cache", pytest.approx(0.9989, abs=5e-5)),
    ],
)
def test_reranker(client, workloads, query, count, best, probability):
    with np.load(workloads / "rerank_scores.npz") as data:
        scores, passages = (Tensor(data[key], [data["LoD"]]) for key in ("X", "Passages"))
    ranked = client.run("sequence_softmax", {"X": scores})["Out"].sequences()[query]
    assert (len(ranked), ranked.max()) == (count, probability)
    assert best in passages.sequences()[query][ranked.argmax()]
