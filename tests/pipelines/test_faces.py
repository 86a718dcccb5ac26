"""The ready-made face detector through a real server, against OpenCV's FaceDetectorYN."""

import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest

from lodserve import Client
from support.server import Server

FETCH = Path(__file__).parents[2] / "deploy/pipelines/fetch.py"
MODEL = "yunet/yunet_n_640_640.onnx"
SIDE = 640


@pytest.fixture(scope="module")
def faces(tmp_path_factory, workloads):
    pipelines = tmp_path_factory.mktemp("pipelines")
    runpy.run_path(str(FETCH))["fetch"]("faces", pipelines, workloads / MODEL)
    with Server("--pipelines", pipelines) as server, Client(server.address) as client:
        yield lambda images, **attrs: client.run("faces", {"Image": images}, attrs, timeout=100)
        assert "Warning" not in server.output()


@pytest.fixture(scope="module")
def opencv(workloads):
    detector = cv2.FaceDetectorYN.create(str(workloads / MODEL), "", (SIDE, SIDE))

    def detect(image, score_threshold=0.9, nms_threshold=0.3):
        """Scores, boxes and landmarks. Only an image that is too large for the model is scaled."""
        size = np.array(image.shape[1::-1])
        fitted = size * SIDE // max(*size, SIDE)
        detector.setInputSize(fitted.tolist())
        detector.setScoreThreshold(score_threshold)
        detector.setNMSThreshold(nms_threshold)
        rows = detector.detect(cv2.resize(image, fitted)[..., ::-1].copy())[1]
        rows = np.zeros((0, 15)) if rows is None else rows
        rows[:, 2:4] += rows[:, :2]
        points = rows[:, :14].reshape(-1, 7, 2) * size / fitted
        return rows[:, 14], points[:, :2].reshape(-1, 4), points[:, 2:]

    return detect


@pytest.fixture(scope="module")
def images(workloads):
    astronaut, coffee = (
        cv2.imread(str(workloads / name))[..., ::-1].copy()
        for name in ("astronaut.jpg", "coffee.jpg")
    )
    collage = cv2.resize(coffee, (SIDE, 470))
    places = [(0, 0, 300), (310, 10, 180), (500, 20, 120), (330, 220, 80), (430, 230, 56)]
    for n, (x, y, side) in enumerate([*places, (520, 330, 110)]):
        head = astronaut[20:220, 125:325][:, :: (-1) ** n]
        collage[y : y + side, x : x + side] = cv2.resize(
            head, (side, side), interpolation=cv2.INTER_AREA
        )
    # The last face runs past the edge.
    large = cv2.resize(collage, None, fx=2, fy=2)[:, :1190].copy()
    return {"astronaut": astronaut, "coffee": coffee, "collage": collage, "large": large}


def compare(found, image, wanted, pixels, score):
    rows, points, labels = (
        found[slot].sequences()[image] for slot in ("Out", "Keypoints", "Labels")
    )
    scores, boxes, landmarks = wanted
    assert labels.tolist() == ["face"] * len(scores)
    assert (np.diff(rows[:, 1]) <= 0).all()
    # Nearly equal scores may come in either order.
    order = [abs(rows[:, 2:] - box).sum(1).argmin() for box in boxes]
    np.testing.assert_allclose(rows[order, 1], scores, atol=score)
    np.testing.assert_allclose(rows[order, 2:], boxes, atol=pixels)
    np.testing.assert_allclose(points[order, :, :2], landmarks, atol=pixels)
    assert (points[..., 2] == 1).all()


def test_it_agrees_with_opencv_alone_and_batched(faces, opencv, images):
    batch = faces([*images.values()], score_threshold=0.6)
    assert [*map(len, batch["Out"].sequences())] == [1, 0, 6, 6]
    for n, image in enumerate(images.values()):
        wanted = opencv(image, 0.6)
        # OpenCV pads only to a multiple of 32, and the model sees a little of the padding.
        compare(batch, n, wanted, pixels=1.5, score=0.003)
        compare(faces(image, score_threshold=0.6), 0, wanted, pixels=1.5, score=0.003)


@pytest.mark.parametrize("attrs", [{}, {"score_threshold": 0.05, "nms_threshold": 0.9}])
def test_the_same_pixels_give_the_same_faces(faces, opencv, images, attrs):
    padded = np.pad(images["collage"], [(0, SIDE - len(images["collage"])), (0, 0), (0, 0)])
    wanted = opencv(padded, **attrs)
    assert len(wanted[0]) > (12 if attrs else 2)
    compare(faces(images["collage"], **attrs), 0, wanted, pixels=0.01, score=1e-4)


def test_a_request_limits_the_faces(faces, images):
    assert faces(images["collage"], keep_top_k=2)["Keypoints"].data.shape == (2, 5, 3)
    assert faces([])["Keypoints"].data.shape == (0, 5, 3)
