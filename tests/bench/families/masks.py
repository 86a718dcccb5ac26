from itertools import count

import numpy as np

from bench import data, peers
from bench.row import Row
from lodserve_kernels import run

# A 1080p frame in a 640x640 input: a cell of 160x160 is 12 pixels, and 35 rows of them are padding.
TRANSFORM = np.float32([[1 / 3, 1 / 3, 0, 140, 1920, 1080]])
INPUT_SIZE = {"input_size": [640, 640]}
CELL, PADDING = 12, 35
FRAMES = count()


def rows():
    head, prototypes = scene()
    yield Row(
        "decode_masks",
        "with decoding and NMS, 116x8400, 10 objects in 1080p",
        {"head": head, "prototypes": prototypes},
        chain=segment,
        peers=[peers.opencv(segment_on_opencv, head, prototypes, tidy=bitmap_sums)],
        tidy=run_sums,
        atol=1e-3,
    )
    for classes in (1, 21):
        x = smooth(classes)[None]
        yield Row(
            "class_map",
            f"{classes}x160x160 to 1080p",
            {"X": x, "Transform": TRANSFORM},
            INPUT_SIZE,
            peers=[peers.opencv(class_map_on_opencv, x, tidy=class_areas)],
            tidy=class_areas,
        )


def smooth(planes):
    """Random planes of 160x160 cells, whose blobs are some 20 cells wide."""
    blur = np.exp(-(((np.arange(160)[:, None] - np.arange(160)) / 12) ** 2))
    return np.float32(blur @ data.normal(planes, 160, 160, scale=1) @ blur / 15)


def scene():
    """Ten objects, 120 to 600 pixels a side, each of which ten predictions find."""
    rng = data.rng()
    head = rng.random((1, 116, 8400), np.float32) / 100
    for places in rng.permutation(8400)[:100].reshape(10, 10):
        box = rng.uniform([100, 240, 40, 40], [540, 400, 200, 200])
        head[0, :4, places] = box + rng.uniform(-1, 1, (10, 4))
        head[0, 4 + rng.integers(80), places] = rng.uniform(0.3, 0.9, 10)
        head[0, 84:, places] = rng.normal(size=32)
    return head, smooth(32)[None]


def segment(head, prototypes):
    """Runs the operators that `init` writes for a segment export."""
    found = run("yolo_nms", {"X": head}, {"extra": 32, "keep_top_k": -1})
    inputs = {"X": found["Out"], "Index": found["Index"], "Transform": TRANSFORM}
    kept = run("filter_detections", inputs, {"keep_top_k": 300})
    gathering = {"axis": 2, "columns": [84, 116]}
    coefficients = run("gather_rows", {"X": head, "Index": kept["Index"]}, gathering)["Out"]
    boxes = kept["Out"]
    boxes.data[0, 1] = next(FRAMES)  # A camera's boxes never repeat, so no plan may be reused.
    inputs = {"Prototypes": prototypes, "Coefficients": coefficients, "Boxes": boxes}
    return run("decode_masks", inputs | {"Transform": TRANSFORM}, INPUT_SIZE)


def segment_on_opencv(cv2, head, prototypes):
    """Gives each box's pixels and a bitmap of only those, and spends no time on making runs."""
    scores = head[0, 4:84].max(0)
    found = np.flatnonzero(scores > 0.25)
    candidates = head[0][:, found].T
    boxes = candidates[:, :4].copy()
    boxes[:, :2] -= boxes[:, 2:] / 2
    classes = candidates[:, 4:84].argmax(1)
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores[found], classes, 0.25, 0.7)[:300]
    boxes = boxes[kept]
    boxes[:, 2:] += boxes[:, :2]
    corners = (boxes.reshape(-1, 2, 2) - TRANSFORM[0, 2:4]) / TRANSFORM[0, :2]
    windows = np.ceil(corners.clip(0, TRANSFORM[0, 4:])).astype(int).reshape(-1, 4)
    planes, bitmaps = prototypes[0, :, PADDING:-PADDING], []
    for (x1, y1, x2, y2), weights in zip(windows.tolist(), candidates[kept, 84:], strict=True):
        left, top = max(x1 - CELL // 2, 0) // CELL, max(y1 - CELL // 2, 0) // CELL
        right, bottom = (x2 + CELL // 2) // CELL + 1, (y2 + CELL // 2) // CELL + 1
        cells = weights @ planes[:, top:bottom, left:right].transpose(1, 0, 2)
        logits = cv2.resize(cells, None, fx=CELL, fy=CELL)
        bitmaps.append(logits[y1 - top * CELL :, x1 - left * CELL :][: y2 - y1, : x2 - x1] > 0)
    return [windows, *bitmaps]


# Rounding may move single pixels on an outline, so the sides compare areas and their moments.
def run_sums(boxes, runs):
    y, start, end = np.float64(runs).T
    lengths = end - start
    return np.array([len(boxes), lengths.sum(), lengths @ y, lengths @ (start + end - 1) / 2])


def bitmap_sums(windows, *bitmaps):
    pixels = np.vstack([np.argwhere(b) + w[1::-1] for w, b in zip(windows, bitmaps, strict=True)])
    return np.float64([len(windows), len(pixels), *pixels.sum(0)])


def class_areas(classes):
    return np.float64(np.bincount(classes.ravel()))


def class_map_on_opencv(cv2, x):
    planes = x[0, :, PADDING:-PADDING]
    best = cv2.resize(planes[0], (1920, 1080))
    if len(planes) == 1:
        return best > 0.5
    classes = np.zeros(best.shape, np.uint8)
    for number, plane in enumerate(planes[1:], 1):
        scores = cv2.resize(plane, (1920, 1080))
        np.maximum(classes, (scores > best).view(np.uint8) * np.uint8(number), out=classes)
        np.maximum(best, scores, out=best)
    return classes
