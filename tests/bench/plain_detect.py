"""`detect` as a script without lodserve: Pillow or OpenCV, ONNX Runtime, and NumPy or Paddle."""

import io

import numpy as np
import onnxruntime
from PIL import Image

SIDE = 352
THRESHOLD, NMS_TOP_K, KEEP_TOP_K = 0.5, 1000, 100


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


def numpy_nms(boxes, scores):
    """Matrix NMS with linear decay, on all classes at once. Gives rows of class, score and box."""
    labels, cells = np.nonzero(scores > THRESHOLD)
    order = np.argsort(-scores[labels, cells])[:NMS_TOP_K]
    labels, cells = labels[order], cells[order]
    boxes, scores = boxes[cells], scores[labels, cells]
    lows, highs = boxes[:, :2], boxes[:, 2:]
    sides = np.minimum(highs[:, None], highs) - np.maximum(lows[:, None], lows)
    shared, areas = sides.clip(0).prod(2), (highs - lows).prod(1)
    overlaps = np.triu(shared / (areas[:, None] + areas - shared) * (labels[:, None] == labels), 1)
    worst = overlaps.max(0, initial=0)
    scores = scores * ((1 - overlaps) / (1 - worst[:, None])).min(0, initial=1)
    rows = np.column_stack([labels.astype(np.float32), scores, boxes])[scores > THRESHOLD]
    return rows[np.argsort(-rows[:, 1])[:KEEP_TOP_K]]


def paddle_nms(paddle, boxes, scores):
    tensors = paddle.to_tensor(boxes[None].copy()), paddle.to_tensor(scores[None])
    limits = THRESHOLD, NMS_TOP_K, KEEP_TOP_K, THRESHOLD
    return paddle._C_ops.matrix_nms(*tensors, *limits, False, 2.0, -1, True)[0].numpy()


def detect(model, jpeg, paddle=None):
    image, size = decode(jpeg)
    return detections(infer(model, prepare(image))[0], size, paddle)


def detect_with_opencv(model, jpeg):
    """Pillow reads only the header, as OpenCV must be told how far to reduce the image."""
    import cv2

    size = Image.open(io.BytesIO(jpeg)).size
    scale = next((n for n in (8, 4, 2) if min(size) // n >= SIDE), None)
    mode = getattr(cv2, f"IMREAD_REDUCED_COLOR_{scale}") if scale else cv2.IMREAD_COLOR
    return detect_frame(model, cv2.imdecode(np.frombuffer(jpeg, np.uint8), mode), "bgr", size)


def detect_frame(model, frame, pixel_format, size=None):
    """OpenCV reads the array itself, where Pillow would first copy it."""
    import cv2

    if pixel_format == "nv12":
        frame = cv2.cvtColor(frame, cv2.COLOR_YUV2BGR_NV12)
    batch = cv2.dnn.blobFromImage(frame, 1 / 255, (SIDE, SIDE), swapRB=pixel_format == "rgb")
    return detections(infer(model, batch)[0], size or frame.shape[1::-1])


def detections(head, size, paddle=None):
    cells = np.indices(head.shape[1:], np.float32)[::-1]
    centres = (cells + np.tanh(head[1:3])) / head.shape[1]
    halves = 0.5 / (1 + np.exp(-head[3:5]))
    boxes = np.concatenate([centres - halves, centres + halves]).reshape(4, -1).T
    scores = (head[0] ** 0.6 * head[5:] ** 0.4).reshape(80, -1)
    rows = paddle_nms(paddle, boxes, scores) if paddle else numpy_nms(boxes, scores)
    rows[:, 2:] = rows[:, 2:].clip(0, 1) * (size * 2)
    return rows
