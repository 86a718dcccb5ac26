import numpy as np

from bench import data, peers
from bench.row import Row
from lodserve_kernels import Tensor
from support import heads

# In pixels: a corner can be the small difference of large numbers.
ATOL = 1e-3


def rows():
    x = data.normal(1, 80, 8400)
    yield Row(
        "sigmoid",
        "80x8400",
        {"X": x},
        peers=[
            peers.numpy(heads.sigmoid, x),
            *peers.onnx("Sigmoid", x),
            peers.paddle(lambda paddle, X: paddle._C_ops.sigmoid(X)),
        ],
        copy=True,
    )
    yield from decoders()
    yield yolo_box("most cells under the threshold", objectness=-11)
    yield yolo_box("most cells over the threshold", objectness=0)
    yield box_coder("decode 8732 priors", "decode_center_size", data.normal(1, 8732, 4, scale=1))
    yield box_coder("encode 20x8732", "encode_center_size", some_boxes(20))

    lengths = [100] * 4
    found = Tensor.from_lengths(640 * uniform(400, 6), lengths)
    transform = np.float32([[1 / 3, 1 / 3, 0, 140, 1920, 1080]] * 4)
    peer = peers.numpy(heads.map_boxes, found.data, transform, lengths)
    yield Row("map_boxes", "4 images of 100", {"X": found, "Transform": transform}, peers=[peer])
    yield from kept_rows(found, transform, lengths)


def kept_rows(found, transform, lengths):
    points = Tensor.from_lengths(640 * uniform(400, 17, 3), lengths)

    def map_points():
        t, out = np.repeat(transform, lengths, 0)[:, None], points.data.copy()
        np.clip((out[..., :2] - t[..., 2:4]) / t[..., :2], 0, t[..., 4:], out=out[..., :2])
        return out

    inputs = {"X": points, "Transform": transform}
    yield Row("map_points", "400 poses", inputs, peers=[peers.numpy(map_points)])

    head, index = uniform(1, 56, 8400), data.rng().integers(0, 8400, (100, 1), np.int32)
    peer = peers.numpy(lambda: head[0, 5:].take(index[:, 0], 1).T.reshape(-1, 17, 3))
    attrs = {"axis": 2, "columns": [5, 56], "shape": [17, 3]}
    yield Row("gather_rows", "100 poses of 8400", {"X": head, "Index": index}, attrs, peers=[peer])

    rows = uniform(300, 6)
    rows[:, 0] = np.arange(300) % 8

    def filter_detections():
        kept = rows[(rows[:, 1] > 0.25) & ((rows[:, 0] == 0) | (rows[:, 0] == 2))]
        return kept[np.argsort(-kept[:, 1], kind="stable")]

    attrs, peer = {"classes": [0, 2], "min_score": 0.25}, peers.numpy(filter_detections)
    yield Row("filter_detections", "300 by class and score", {"X": rows}, attrs, peers=[peer])


def uniform(*shape):
    return data.rng().random(shape, np.float32)


def some_boxes(count):
    values = uniform(count, 4)
    return heads.corners(values[:, :2], 0.1 + values[:, 2:])


def decoders():
    def row(op, x, attrs, *args):
        style = attrs["style"]
        peer = peers.numpy(getattr(heads, style), x, *args)
        work = f"{style} {'x'.join(map(str, x.shape[1:]))}"
        return Row(op, work, {"X": x}, attrs, peers=[peer], atol=ATOL)

    yield row("decode_center_boxes", uniform(1, 25200, 85), {"style": "yolov5"})
    yield row("decode_center_boxes", uniform(1, 84, 8400), {"style": "yolov8"})
    attrs = {"style": "yolox", "input_size": [640, 640]}
    grids = heads.grids([640, 640], [8, 16, 32], np.float32)
    yield row("decode_grid_boxes", uniform(1, 8400, 85), attrs, *grids)
    attrs = {"style": "fastestdet", "input_size": [352, 352]}
    yield row("decode_grid_boxes", uniform(1, 85, 22, 22), attrs, [352, 352])

    layout, source = data.workload(
        "detect_picodet_layout",
        otherwise=lambda: {"Scores": uniform(1, 10, 10105), "BoxLogits": data.normal(1, 10105, 32)},
    )
    scores, logits = heads.swapped(layout["Scores"][:1]), layout["BoxLogits"].reshape(1, -1, 32)
    attrs = {"input_size": [800, 608], "strides": [8, 16, 32, 64]}
    grids = heads.grids(**attrs, dtype=np.float32)
    yield Row(
        "decode_distance_boxes",
        "PicoDet 10105x32",
        {"Scores": scores, "Distances": logits},
        attrs,
        peers=[peers.numpy(heads.distances, scores, logits, *grids)],
        data=source,
        atol=ATOL,
    )


def yolo_box(work, objectness):
    x = data.normal(1, 255, 52, 52, scale=1)
    x[:, 4::85] = 3 * x[:, 4::85] + objectness
    anchors = [10, 13, 16, 30, 33, 23]

    def on_paddle(paddle, X, ImgSize):
        return paddle._C_ops.yolo_box(X, ImgSize, anchors, 80, 0.01, 8, True, 1.0, False, 0.5)

    return Row(
        "yolo_box",
        f"255x52x52, {work}",
        {"X": x, "ImgSize": np.int32([[480, 640]])},
        {"anchors": anchors, "class_num": 80, "downsample_ratio": 8},
        peers=[peers.paddle(on_paddle)],
        atol=ATOL,
    )


def box_coder(work, code_type, targets):
    variance = [0.1, 0.1, 0.2, 0.2]

    def on_paddle(paddle, PriorBox, TargetBox):
        return paddle._C_ops.box_coder(PriorBox, None, TargetBox, code_type, True, 0, variance)

    return Row(
        "box_coder",
        work,
        {"PriorBox": some_boxes(8732), "TargetBox": targets},
        {"code_type": code_type, "variance": variance},
        peers=[peers.paddle(on_paddle)],
        atol=2e-5,
    )
