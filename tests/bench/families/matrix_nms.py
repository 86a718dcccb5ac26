from functools import partial

import numpy as np

from bench import data, peers
from bench.row import Row

THRESHOLD, NMS_TOP_K, KEEP_TOP_K = 0.01, 1000, 100

# The file, what a batch row is, its classes and boxes, and whether those are normalized.
DETECTORS = [
    ("detect_coco80", "image", 80, 484, True),
    ("detect_picodet_layout", "page", 10, 10105, False),
    ("detect_face", "image", 2, 4420, True),
]


def rows():
    for file, item, classes, count, normalized in DETECTORS:
        batch, source = data.workload(file, otherwise=partial(stand_in, classes, count, normalized))
        boxes, scores = batch["BBoxes"][1:2], batch["Scores"][1:2]
        yield Row(
            "matrix_nms",
            f"{file}, {item} 1",
            {"BBoxes": boxes, "Scores": scores},
            {
                "score_threshold": THRESHOLD,
                "post_threshold": THRESHOLD,
                "nms_top_k": NMS_TOP_K,
                "keep_top_k": KEEP_TOP_K,
                "background_label": -1,
                "normalized": normalized,
            },
            peers=[
                peers.openvino(partial(on_openvino, normalized), boxes, scores, tidy=ranked),
                peers.paddle(on_paddle, normalized, tidy=ranked),
            ],
            data=source,
            tidy=ranked,
        )


def stand_in(classes, count, normalized):
    rng = data.rng()
    centres, halves = rng.random((2, count, 2)), rng.uniform(0.02, 0.2, (2, count, 2))
    boxes = np.concatenate([centres - halves, centres + halves], -1) * (1 if normalized else 800)
    scores = rng.random((2, classes, count)) ** 20
    return {"BBoxes": boxes.astype(np.float32), "Scores": scores.astype(np.float32)}


def ranked(out, index, _counts):
    """Detections by class and box, since scores that nearly tie may come in either order."""
    order = np.lexsort((index.ravel(), out[:, 0]))
    return out[order], index.ravel()[order]


def on_paddle(paddle, normalized, BBoxes, Scores):
    return paddle._C_ops.matrix_nms(
        BBoxes, Scores, THRESHOLD, NMS_TOP_K, KEEP_TOP_K, THRESHOLD, False, 2.0, -1, normalized
    )


def on_openvino(normalized, opset, boxes, scores):
    return opset.matrix_nms(
        boxes,
        scores,
        sort_result_type="score",
        score_threshold=THRESHOLD,
        post_threshold=THRESHOLD,
        nms_top_k=NMS_TOP_K,
        keep_top_k=KEEP_TOP_K,
        background_class=-1,
        normalized=normalized,
    )
