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
