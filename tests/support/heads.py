"""The box operators in plain NumPy: references in float64, and benchmark peers in float32."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def corners(center, size):
    half = size / 2
    return np.concatenate([center - half, center + half], -1)


def grid(height, width, dtype):
    """Each cell's (column, row)."""
    return np.indices((height, width), dtype)[::-1].reshape(2, -1).T.copy()


def grids(input_size, strides, dtype=np.float64):
    """Each cell's (column, row) and stride, for all strides."""
    levels = [grid(*(-(-side // stride) for side in input_size), dtype) for stride in strides]
    steps = np.repeat(strides, [len(level) for level in levels])
    return np.concatenate(levels), steps[:, None].astype(dtype)


def swapped(x):
    return np.ascontiguousarray(x.swapaxes(1, 2))


def yolov5(x):
    return corners(x[..., :2], x[..., 2:4]), swapped(x[..., 5:] * x[..., 4:5])


def yolov8(x):
    box = x[:, :4].swapaxes(1, 2)
    return corners(box[..., :2], box[..., 2:]), x[:, 4:].copy()


def yolox(x, cells, steps):
    boxes = corners((cells + x[..., :2]) * steps, np.exp(x[..., 2:4]) * steps)
    return boxes, swapped(x[..., 5:] * x[..., 4:5])


def fastestdet(x, input_size):
    images, channels, height, width = x.shape
    x = x.reshape(images, channels, height * width)
    box, size = x[:, 1:5].swapaxes(1, 2), np.array(input_size[::-1], x.dtype)
    step = size / np.array([width, height], x.dtype)
    center = (grid(height, width, x.dtype) + np.tanh(box[..., :2])) * step
    return corners(center, sigmoid(box[..., 2:]) * size), x[:, :1] ** 0.6 * x[:, 5:] ** 0.4


def distances(scores, logits, cells, steps, offset=0.5):
    bins = logits.shape[2] // 4
    logits = swapped(logits).reshape(len(logits), 4, bins, len(cells))
    weights = np.exp(logits - logits.max(2, keepdims=True))
    reach = (np.arange(bins, dtype=logits.dtype) @ weights / weights.sum(2)).swapaxes(1, 2)
    center = cells + offset
    boxes = np.concatenate([center - reach[..., :2], center + reach[..., 2:]], -1)
    return boxes * steps, swapped(scores)


def map_boxes(x, transform, lengths, clip=True):
    scale, offset, size = (
        transform[:, [at, at + 1, at, at + 1]].repeat(lengths, 0) for at in (0, 2, 4)
    )
    boxes = (x[:, -4:] - offset) / scale
    return np.concatenate([x[:, :-4], boxes.clip(0, size) if clip else boxes], 1)


def queries(x, boxes, style, input_size, score_threshold, keep_top_k):
    """`Out` and each row's query, for one image."""
    if style == "sigmoid":
        order = np.flatnonzero(sigmoid(x) > score_threshold)
        order = order[np.argsort(-x.flat[order], kind="stable")][:keep_top_k]
        (chosen, labels), scores = np.divmod(order, x.shape[1]), sigmoid(x.flat[order])
    else:
        if style == "softmax":
            weights = np.exp(x - x.max(1, keepdims=True))
            table = weights[:, :-1] / weights.sum(1, keepdims=True)
        else:
            boxes, table = x[:, :4], x[:, 4:5] if style == "rows" else x[:, 4:]
        scores = table.max(1)
        chosen = np.flatnonzero(scores > score_threshold)
        chosen = chosen[np.argsort(-scores[chosen], kind="stable")][:keep_top_k]
        labels = x[chosen, 5] if style == "rows" else table[chosen].argmax(1)
        scores = scores[chosen]
    pixels = corners(boxes[chosen, :2], boxes[chosen, 2:]) * np.tile(input_size[::-1], 2)
    return np.column_stack([labels, scores, pixels]), chosen


def landmarks(scores, objectness, boxes, points, cells, steps):
    scores, objectness, boxes, points = (
        np.concatenate(levels, 1) for levels in (scores, objectness, boxes, points)
    )
    keypoints = np.ones((*points.shape[:2], points.shape[2] // 2, 3), points.dtype)
    offsets = points.reshape(*keypoints.shape[:3], 2)
    keypoints[..., :2] = (cells[:, None] + offsets) * steps[:, None]
    return (
        corners((cells + boxes[..., :2]) * steps, np.exp(boxes[..., 2:]) * steps),
        swapped(np.sqrt(scores.clip(0, 1) * objectness.clip(0, 1))),
        keypoints,
    )
