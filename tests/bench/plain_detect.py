"""`detect` as a script without lodserve: Pillow, NumPy, ONNX Runtime and the NMS of Paddle."""

import io

import numpy as np
import onnxruntime
from PIL import Image

SIDE = 352


def open_model(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    # Or its threads would spin through the other sides' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def decode(jpeg):
    """At a reduced size where that still covers the model's input. Also gives the full size."""
    image = Image.open(io.BytesIO(jpeg))
    size = image.size
    image.draft("RGB", (SIDE, SIDE))
    image.load()
    return image, size


def prepare(image):
    """The model's own resize has no antialiasing, which in Pillow is an affine transform."""
    stretch = (image.width / SIDE, 0, 0, 0, image.height / SIDE, 0)
    small = image.transform(
        (SIDE, SIDE), Image.Transform.AFFINE, stretch, Image.Resampling.BILINEAR
    )
    planes = np.asarray(small).transpose(2, 0, 1)[None, ::-1]
    return np.ascontiguousarray(planes, np.float32) / np.float32(255)


def infer(model, batch):
    return model.run(None, {"input.1": batch})[0]


def detect(paddle, model, jpeg):
    image, size = decode(jpeg)
    head = infer(model, prepare(image))[0]
    cells = np.indices(head.shape[1:], np.float32)[::-1]
    centres = (cells + np.tanh(head[1:3])) / head.shape[1]
    halves = 0.5 / (1 + np.exp(-head[3:5]))
    boxes = np.concatenate([centres - halves, centres + halves]).reshape(1, 4, -1)
    scores = (head[0] ** 0.6 * head[5:] ** 0.4).reshape(1, 80, -1)
    tensors = paddle.to_tensor(boxes.transpose(0, 2, 1).copy()), paddle.to_tensor(scores)
    rows = paddle._C_ops.matrix_nms(*tensors, 0.5, 1000, 100, 0.5, False, 2.0, -1, True)[0].numpy()
    rows[:, 2:] = rows[:, 2:].clip(0, 1) * (size * 2)
    return rows
