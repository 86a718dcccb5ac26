"""All that follows a pose model in the pipeline that `init` writes."""

import numpy as np

from bench import data, peers
from bench.row import Row
from lodserve_kernels import run

SCORE, IOU, MOST = 0.25, 0.7, 300
CELLS, POINTS = 8400, 17
CELLS_PER_PERSON = 10  # A head is trained to give each object at this many cells.
TRANSFORM = np.float32([[1 / 3, 1 / 3, 0, 140, 1920, 1080]])

NMS = {"score_threshold": SCORE, "nms_threshold": IOU, "keep_top_k": -1, "extra": 3 * POINTS}
KEEP = {"keep_top_k": MOST}
GATHER = {"axis": 2, "columns": [5, 5 + 3 * POINTS], "shape": [POINTS, 3]}


def rows():
    for people in (5, 30):
        head = head_with(people)
        yield Row(
            "pose post-processing",
            f"56x8400, {people} people",
            {"head": head, "transform": TRANSFORM},
            chain=on_lodserve,
            peers=[peers.opencv(on_opencv, head, TRANSFORM)],
            atol=1e-3,
        )
    yield detector_row()


def detector_row():
    """The first step alone, on a head with 80 classes."""
    head = np.concatenate(
        [head_with(5)[:, :5], 0.05 * data.rng().random((1, 79, CELLS), np.float32)], 1
    )

    def nms(cv2):
        found = head[0, :, np.flatnonzero(head[0, 4:].max(0) > SCORE)]
        classes, scores = found[:, 4:].argmax(1), found[:, 4:].max(1)
        found[:, :2] -= found[:, 2:4] / 2
        kept = cv2.dnn.NMSBoxesBatched(found[:, :4], scores, classes, SCORE, IOU)[:MOST]
        found[:, 2:4] += found[:, :2]
        return np.column_stack([classes[kept], scores[kept], found[kept, :4]])

    return Row("yolo_nms", "84x8400, 5 objects", {"X": head}, peers=[peers.opencv(nms)], atol=1e-3)


def head_with(people):
    rng = data.rng()
    head = 640 * rng.random((1, 5 + 3 * POINTS, CELLS), np.float32)
    head[0, 4] *= 0.05 / 640
    head[0, 7::3] /= 640
    for cells in rng.choice(CELLS, (people, CELLS_PER_PERSON), replace=False):
        box = rng.uniform([0, 200, 40, 100], [640, 440, 100, 250])
        head[0, :4, cells] = box + rng.normal(0, 1, (len(cells), 4))
        head[0, 4, cells] = rng.uniform(0.5, 0.95, len(cells))
    return head


def on_lodserve(head, transform):
    found = run("yolo_nms", {"X": head}, NMS)
    inputs = {"X": found["Out"], "Index": found["Index"], "Transform": transform}
    kept = run("filter_detections", inputs, KEEP)
    points = run("gather_rows", {"X": head, "Index": kept["Index"]}, GATHER)["Out"]
    keypoints = run("map_points", {"X": points, "Transform": transform})["Out"]
    return {"Out": kept["Out"], "Keypoints": keypoints}


def on_opencv(cv2, head, transform):
    """Applies the threshold first, so that it never transposes or decodes the whole head."""
    scores = head[0, 4:5]
    cells = np.flatnonzero(scores.max(0) > SCORE)
    found = head[0, :, cells]
    classes, scores = found[:, 4:5].argmax(1), found[:, 4:5].max(1)
    found[:, :2] -= found[:, 2:4] / 2
    kept = cv2.dnn.NMSBoxesBatched(found[:, :4], scores, classes, SCORE, IOU)[:MOST]
    found = found[kept]
    found[:, 2:4] += found[:, :2]
    scale, offset, size = transform.reshape(3, 2)
    out = np.empty((len(found), 6), np.float32)
    out[:, 0], out[:, 1] = classes[kept], scores[kept]
    out[:, 2:] = ((found[:, :4].reshape(-1, 2, 2) - offset) / scale).clip(0, size).reshape(-1, 4)
    points = found[:, 5:].reshape(-1, POINTS, 3)
    points[..., :2] = ((points[..., :2] - offset) / scale).clip(0, size)
    return out, points
