"""Calls that keep a worker busy."""

import numpy as np


def slow_call(boxes=400_000):
    """Matrix NMS with no top-k is quadratic: by default it runs until it is cancelled."""
    random = np.random.default_rng(0)
    corners = random.random((1, boxes, 2), np.float32)
    inputs = {
        "BBoxes": np.concatenate([corners, corners + 0.1], -1),
        "Scores": random.random((1, 1, boxes), np.float32),
    }
    attrs = {"score_threshold": -1, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}
    return "matrix_nms", inputs, attrs
