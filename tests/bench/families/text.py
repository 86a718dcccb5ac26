import math

import numpy as np

from bench import data, peers
from bench.row import Row

SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def rows():
    corners = tilted_lines()
    rng = data.rng()
    y, x = np.indices((1088, 1920))
    frame = np.stack([128 + 100 * np.sin(x / n) * np.cos(y / n) for n in (5, 7, 9)], -1)
    inputs = {"Image": (frame := frame.astype(np.uint8)), "Corners": corners}
    # OpenCV rounds to whole pixel values, and older versions place samples to 1/32 of a pixel.
    peer = peers.opencv(cut_outs, frame, corners, tidy=as_columns)
    yield Row("crop_corners", "20 tilted lines from 1080p", inputs, peers=[peer], atol=1.5 / 255)

    text = np.zeros(x.shape, np.float32)
    for a, b, _, d in corners:
        u, v = np.tensordot(np.linalg.inv(np.c_[b - a, d - a]), [x - a[0], y - a[1]], 1)
        text[(abs(u - 0.5) < 0.5) & (abs(v - 0.5) < 0.25)] = rng.uniform(0.7, 1)
    yield Row(
        "text_boxes",
        "20 tilted lines in 1088x1920",
        {"X": text[None, None]},
        peers=[peers.opencv(text_boxes, text, tidy=by_height)],
        tidy=by_height,
        atol=1,
    )


def tilted_lines():
    cos, sin = math.cos(0.05), math.sin(0.05)
    widths = data.rng().integers(200, 900, 20)
    lines = [SQUARE * [width, 36] + [100, 30 + 48 * row] for row, width in enumerate(widths)]
    return (np.array(lines) @ [[cos, sin], [-sin, cos]]).round().astype(np.float32)


def cut_outs(cv2, frame, lines):
    blobs = []
    for corners in lines:
        sides = [math.dist(corners[at], corners[at - 1]) for at in range(4)]
        size = math.ceil(48 * max(sides[1::2]) / max(sides[::2])), 48
        matrix = cv2.getPerspectiveTransform(corners - 0.5, np.float32(SQUARE * size - 0.5))
        cut = cv2.warpPerspective(frame, matrix, size, borderMode=cv2.BORDER_REPLICATE)
        blobs.append(cv2.dnn.blobFromImage(cut, 1 / 255))
    return blobs


def as_columns(*blobs):
    return np.concatenate([np.moveaxis(blob[0], -1, 0) for blob in blobs])


def text_boxes(cv2, text):
    mask = cv2.dilate((text > 0.3).view(np.uint8), np.ones((2, 2), np.uint8))
    boxes = []
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        _, (w, h), _ = rectangle = cv2.minAreaRect(contour)
        corners = cv2.boxPoints(rectangle).astype(np.int32)
        x, y, width, height = cv2.boundingRect(corners)
        inside = cv2.fillConvexPoly(np.zeros((height, width), np.uint8), corners - (x, y), 1)
        if min(w, h) >= 3 and cv2.mean(text[y : y + height, x : x + width], inside)[0] >= 0.5:
            more = 1.6 * w * h / (w + h)
            centre, (w, h), angle = cv2.minAreaRect(corners)
            boxes.append(cv2.boxPoints((centre, (w + more, h + more), angle)))
    return np.round(boxes)


def by_height(corners, *_):
    """Each box's hull, since the sides start at different corners."""
    hulls = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    return hulls[hulls[:, 1].argsort()]
