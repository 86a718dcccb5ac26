"""Inputs and pieces of the reference that both kinds of NMS are tested with."""

import numpy as np

OPEN = {"score_threshold": 0.0, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}


def iou_matrix(boxes, pad):
    low, high = boxes[:, :2], boxes[:, 2:]
    area = np.where((high < low).any(1), 0, (high - low + pad).prod(1))
    shared = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low) + pad).prod(2)
    apart = ((low[:, None] > high) | (high[:, None] < low)).any(2)
    return np.where(apart, 0, shared / (area[:, None] + area - shared))


def first(items, top_k):
    return items if top_k < 0 else items[:top_k]


def scattered(rng, images, classes, count):
    low = rng.uniform(0, 30, (images, count, 2))
    boxes = np.concatenate([low, low + rng.uniform(3, 15, low.shape)], axis=2)
    return boxes.astype(np.float32), rng.random((images, classes, count), np.float32)


def on_a_grid(rng, images, classes, count, *, sides=(0, 5), sixteenths=(0, 20)):
    """Few distinct values, hence duplicates, zero areas and ties before and after decay."""
    low = rng.integers(0, 2 + count // 8, (images, count, 2))
    boxes = np.concatenate([low, low + rng.integers(*sides, low.shape)], axis=2)
    scores = rng.integers(*sixteenths, (images, classes, count)) / 16
    return boxes.astype(np.float32), scores.astype(np.float32)


def apart(count):
    return np.float32([[[2 * i, 0, 2 * i + 1, 1] for i in range(count)]])


def kept(out):
    """(class, score, index) for each row."""
    rows = zip(out["Out"].data.tolist(), out["Index"].data.tolist(), strict=True)
    return [(row[0], row[1], index) for row, [index] in rows]
