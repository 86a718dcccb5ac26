"""Rotated boxes as in the pipeline that `init` writes, and the heads of DETRs and YuNet."""

from functools import partial

import numpy as np

from bench import data, peers
from bench.row import Row
from lodserve_kernels import run
from support import heads, rotated

SCORE, IOU, MOST = 0.25, 0.7, 300
CELLS, CLASSES = 21504, 15
OBJECTS, CELLS_PER_OBJECT = 30, 10
TRANSFORM = np.float32([[0.5, 0.5, 0, 128, 2048, 1536]])

NMS = {"style": "yolov8", "score_threshold": SCORE, "nms_threshold": IOU, "keep_top_k": -1}
ULTRALYTICS = {**NMS, "iou": "probabilistic", "method": "fast"}
KEEP, GATHER, UNCLIPPED = {"keep_top_k": MOST}, {"axis": 0}, {"clip": False}


def rows():
    for kinds in (3, CLASSES):
        head = rotated_head(kinds)
        for iou, attrs, peer in [
            ("probabilistic", ULTRALYTICS, peers.numpy(on_numpy, head)),
            ("polygon", NMS, peers.opencv(on_opencv, head)),
        ]:
            yield Row(
                "rotated post-processing",
                f"20x{CELLS}, {OBJECTS * CELLS_PER_OBJECT} candidates of {kinds} classes, {iou}",
                {"head": head},
                chain=partial(on_lodserve, attrs),
                peers=[peer],
                atol=1e-3,
            )
    yield queries("softmax", 100, 92)
    yield queries("sigmoid", 300, 80)
    yield landmarks()


def rotated_head(kinds):
    rng = data.rng()
    head = 0.05 * rng.random((1, 5 + CLASSES, CELLS), np.float32)
    for cells in rng.choice(CELLS, (OBJECTS, CELLS_PER_OBJECT), replace=False):
        box = rng.uniform([0, 128, 60, 30, 0], [1024, 896, 120, 60, 2])
        head[0, :4, cells] = box[:4] + rng.normal(0, 1, (len(cells), 4))
        head[0, -1, cells] = box[4] + rng.normal(0, 0.01, len(cells))
        head[0, 4 + rng.integers(kinds), cells] = rng.uniform(0.5, 0.95, len(cells))
    return head


def on_lodserve(attrs, head):
    found = run("rotated_nms", {"X": head}, attrs)
    kept = run("filter_detections", {"X": found["Out"], "Transform": TRANSFORM}, KEEP | UNCLIPPED)
    points = run("gather_rows", {"X": found["Corners"], "Index": kept["Index"]}, GATHER)["Out"]
    corners = run("map_points", {"X": points, "Transform": TRANSFORM}, UNCLIPPED)["Out"]
    return {"Out": kept["Out"], "Corners": corners}


def candidates(head):
    """Best first. The threshold comes first, so that the whole head is never transposed."""
    best = head[0, 4:-1].max(0)
    cells = np.flatnonzero(best > SCORE)
    cells = cells[np.argsort(-best[cells])]
    found = head[0][:, cells]
    return found[[0, 1, 2, 3, -1]].T, found[4:-1].argmax(0), best[cells]


def results(boxes, classes, scores, kept):
    kept = kept[:MOST]
    corners = (rotated.corners(boxes[kept]) - TRANSFORM[0, 2:4]) / TRANSFORM[0, :2]
    return np.column_stack([classes[kept], scores[kept], rotated.hulls(corners)]), corners


def on_numpy(head):
    """Compares only the pairs of one class, where Ultralytics fills the whole matrix."""
    boxes, classes, scores = candidates(head)
    order = np.arange(len(boxes), dtype=np.int16)
    labels = classes.astype(np.int8)
    pairs = np.flatnonzero((labels[:, None] == labels) & (order[:, None] < order))
    better, worse = np.divmod(pairs, len(boxes))
    stays = np.ones(len(boxes), bool)
    stays[worse[rotated.probabilistic_ious(boxes, better, worse) > IOU]] = False
    return results(boxes, classes, scores, np.flatnonzero(stays))


def on_opencv(cv2, head):
    boxes, classes, scores = candidates(head)
    rectangles = [
        ((x, y), (w, h), a) for x, y, w, h, a in (boxes * [1, 1, 1, 1, 180 / np.pi]).tolist()
    ]
    kept = []
    for label in np.unique(classes):
        own = np.flatnonzero(classes == label)
        chosen = cv2.dnn.NMSBoxesRotated([rectangles[i] for i in own], scores[own], SCORE, IOU)
        kept.append(own[chosen])
    return results(boxes, classes, scores, np.sort(np.concatenate(kept)))


def queries(style, count, width):
    rng = data.rng()
    x, boxes = data.normal(1, count, width, scale=1) - 5, rng.random((1, count, 4), np.float32)
    x[..., -1] += 10 * (style == "softmax")
    x[0, rng.choice(count, 20, replace=False), rng.integers(width - 1, size=20)] += 12
    attrs = {"style": style, "input_size": [640, 640], "score_threshold": 0.5, "keep_top_k": MOST}
    peer = peers.numpy(heads.queries, x[0], boxes[0], *attrs.values(), tidy=lambda out, _: out)
    work = f"{style} {count}x{width}"
    return Row("decode_queries", work, {"X": x, "Boxes": boxes}, attrs, peers=[peer], atol=1e-3)


def landmarks():
    rng, size = data.rng(), [640, 640]
    inputs = {
        slot: [rng.random((1, cells, width), np.float32) for cells in (6400, 1600, 400)]
        for slot, width in {"Scores": 1, "Objectness": 1, "Boxes": 4, "Points": 10}.items()
    }
    grids = heads.grids(size, [8, 16, 32], np.float32)
    peer = peers.numpy(heads.landmarks, *inputs.values(), *grids)
    attrs = {"input_size": size}
    return Row("decode_landmark_boxes", "YuNet 640x640", inputs, attrs, peers=[peer], atol=1e-3)
