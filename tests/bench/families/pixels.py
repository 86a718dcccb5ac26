import math

import numpy as np

from bench import data, peers
from bench.row import Row

# The peers round to whole pixel values, Pillow after each of its passes.
ROUNDING = {"rtol": 0, "atol": 1.2 / 255}
# OpenCV's YUV matrix has three decimals, so a converted pixel may round the other way too.
CONVERTING = {"rtol": 0, "atol": 2.2 / 255}


def rows():
    frame = data.rng().integers(0, 256, (1080, 1920, 3), np.uint8)
    square = {"size": [640, 640], "swap_rb": True}
    for work, attrs, peer in [
        ("1080p to 640x640", square, peers.opencv(stretch, frame)),
        ("1080p letterbox", square | {"fit": "letterbox"}, peers.opencv(letterbox, frame)),
        ("1080p antialias", smooth(640, "antialias"), pillow(frame, 640, "BILINEAR")),
        ("1080p to 224x224 bicubic", smooth(224, "bicubic"), pillow(frame, 224, "BICUBIC")),
    ]:
        yield Row("prepare_image", work, {"Image": frame}, attrs, peers=[peer], **ROUNDING)

    photo = np.ascontiguousarray(frame[:400, :600])
    attrs = {"size": [352, 352], "swap_rb": True}
    peer = peers.opencv(stretch, photo, 352)
    yield Row(
        "prepare_image", "600x400 to 352x352", {"Image": photo}, attrs, peers=[peer], **ROUNDING
    )

    nv12 = data.rng().integers(0, 256, (1620, 1920), np.uint8)
    yield Row(
        "prepare_image",
        "1080p NV12 to 640x640",
        {"Image": nv12},
        {"size": [640, 640], "pixel_format": "nv12"},
        peers=[peers.opencv(from_nv12, nv12)],
        **CONVERTING,
    )

    corners = data.rng().integers(0, 1000, (20, 2))
    boxes = np.hstack([corners, corners + data.rng().integers([80, 20], [600, 60], (20, 2))])
    yield Row(
        "crop_boxes",
        "20 lines from 1080p",
        {"Image": frame, "Boxes": boxes.astype(np.float32)},
        peers=[peers.opencv(cut_outs, frame, boxes.tolist(), tidy=as_columns)],
        **ROUNDING,
    )
    corners = data.rng().integers(0, 600, (8, 2))
    boxes = np.hstack([corners, corners + data.rng().integers(100, 480, (8, 2))])
    yield Row(
        "crop_boxes",
        "8 boxes to 224x224",
        {"Image": frame, "Boxes": boxes.astype(np.float32)},
        {"size": [224, 224]},
        peers=[peers.opencv(squares, frame, boxes.tolist())],
        **ROUNDING,
    )


def smooth(side, sampling):
    return {"size": [side, side], "sampling": sampling}


def stretch(cv2, frame, side=640):
    return cv2.dnn.blobFromImage(frame, 1 / 255, (side, side), swapRB=True)


def from_nv12(cv2, frame):
    return cv2.dnn.blobFromImage(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12), 1 / 255, (640, 640))


def letterbox(cv2, frame):
    small = cv2.resize(frame, (640, 360))
    padded = cv2.copyMakeBorder(small, 140, 140, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    return cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True)


def pillow(frame, side, resampling):
    def prepare(module, image):
        small = np.asarray(image.resize((side, side), module.Resampling[resampling]))
        return np.multiply(small.transpose(2, 0, 1)[None], np.float32(1 / 255), order="C")

    return peers.pillow(prepare, frame)


def cut_outs(cv2, frame, boxes):
    cuts = [frame[top:bottom, left:right] for left, top, right, bottom in boxes]
    return [
        cv2.dnn.blobFromImage(cut, 1 / 255, (math.ceil(48 * cut.shape[1] / cut.shape[0]), 48))
        for cut in cuts
    ]


def squares(cv2, frame, boxes):
    cuts = [frame[top:bottom, left:right] for left, top, right, bottom in boxes]
    return cv2.dnn.blobFromImages(cuts, 1 / 255, (224, 224))


def as_columns(*blobs):
    return np.concatenate([np.moveaxis(blob[0], -1, 0) for blob in blobs])
