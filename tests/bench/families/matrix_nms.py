from functools import partial

import numpy as np

from bench import data, peers
from bench.row import Row

THRESHOLD, NMS_TOP_K, KEEP_TOP_K = 0.01, 1000, 100

# What a row's name adds, both thresholds, whether decay is Gaussian, and keep_top_k.
SETTINGS = [
    ("", THRESHOLD, False, KEEP_TOP_K),
    (", thresholds 0.05", 0.05, False, KEEP_TOP_K),
    (", thresholds 0.3", 0.3, False, KEEP_TOP_K),
    (", Gaussian", THRESHOLD, True, KEEP_TOP_K),
    (", Gaussian, thresholds 0.05", 0.05, True, KEEP_TOP_K),
    (", Gaussian, thresholds 0.3", 0.3, True, KEEP_TOP_K),
    (", no keep_top_k", THRESHOLD, False, -1),
    (", no keep_top_k, Gaussian", THRESHOLD, True, -1),
]

# The file, what a batch row is, its classes and boxes, and whether those are normalized.
DETECTORS = [
    ("detect_coco80", "image", 80, 484, True),
    ("detect_picodet_layout", "page", 10, 10105, False),
    ("detect_face", "image", 2, 4420, True),
]

PADDLE_ORDER = [
    "score_threshold",
    "nms_top_k",
    "keep_top_k",
    "post_threshold",
    "use_gaussian",
    "gaussian_sigma",
    "background_label",
    "normalized",
]


def rows():
    for file, item, classes, count, normalized in DETECTORS:
        batch, source = data.workload(file, otherwise=partial(stand_in, classes, count, normalized))
        boxes, scores = batch["BBoxes"][1:2], batch["Scores"][1:2]
        for suffix, threshold, gaussian, keep_top_k in SETTINGS:
            attrs = {
                "score_threshold": threshold,
                "post_threshold": threshold,
                "nms_top_k": NMS_TOP_K,
                "keep_top_k": keep_top_k,
                "use_gaussian": gaussian,
                "gaussian_sigma": 2.0,
                "background_label": -1,
                "normalized": normalized,
            }
            yield Row(
                "matrix_nms",
                f"{file}, {item} 1{suffix}",
                {"BBoxes": boxes, "Scores": scores},
                attrs,
                peers=[
                    peers.openvino(partial(on_openvino, attrs), boxes, scores, tidy=ranked),
                    peers.paddle(on_paddle, [attrs[name] for name in PADDLE_ORDER], tidy=ranked),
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


def on_paddle(paddle, attrs, BBoxes, Scores):
    return paddle._C_ops.matrix_nms(BBoxes, Scores, *attrs)


def on_openvino(attrs, opset, boxes, scores):
    named_alike = dict(attrs)
    decay = "gaussian" if named_alike.pop("use_gaussian") else "linear"
    background = named_alike.pop("background_label")
    return opset.matrix_nms(
        boxes,
        scores,
        sort_result_type="score",
        decay_function=decay,
        background_class=background,
        **named_alike,
    )
