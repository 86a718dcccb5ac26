import numpy as np

from bench import data, peers
from bench.row import Row

ONNX_TYPES = {"float32": 1, "uint8": 2, "int32": 6, "float16": 10}


def rows():
    pixels = data.rng().integers(0, 256, (640, 640, 3), np.uint8)
    planes = data.normal(3, 640, 640)
    yield transpose("640x640x3 uint8 to CHW", pixels, [2, 0, 1])
    yield transpose("3x640x640 to HWC", planes, [1, 2, 0])
    yield transpose("YOLOv8 head 84x8400", data.normal(84, 8400), [1, 0])
    yield transpose("attention heads 8x128x12x32", data.normal(8, 128, 12, 32), [0, 2, 1, 3])
    yield cast("640x640x3", pixels, "float32")
    yield cast("640x640x3", pixels.astype(np.float32), "uint8")
    yield cast("3x640x640", planes, "float16")
    yield cast("3x640x640", planes.astype(np.float16), "float32")
    yield cast("640x640x3", pixels.astype(np.int64), "int32")


def transpose(work, x, axis):
    # Paddle is left out: it returns a view, and moves nothing.
    sides = [peers.numpy(lambda: x.transpose(axis).copy()), *peers.onnx("Transpose", x, perm=axis)]
    if x.ndim == 2:
        sides.append(peers.opencv(lambda cv2: cv2.transpose(x)))
    return Row("transpose", work, {"X": x}, {"axis": axis}, peers=sides, copy=True, rtol=0, atol=0)


def cast(work, x, dtype):
    return Row(
        "cast",
        f"{work} {x.dtype} to {dtype}",
        {"X": x},
        {"out_dtype": dtype},
        peers=[peers.numpy(x.astype, dtype), *peers.onnx("Cast", x, to=ONNX_TYPES[dtype])],
        copy=True,
        rtol=0,
        atol=0,
    )
