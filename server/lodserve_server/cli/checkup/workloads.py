"""What `lodserve bench` times, by operator. A server is loaded with an operator's first row.

Reports from different boards are compared by these names: to change a row, rename it.
"""

from collections.abc import Callable

from lodserve_server.cli.checkup import cases

WORKLOADS: dict[str, dict[str, Callable[[], cases.Case]]] = {
    "softmax": {
        "classifier 1x1000": lambda: cases.softmax(1, 1000),
        "attention 12x128x128": lambda: cases.softmax(12, 128, 128),
        "OCR 59x18710": lambda: cases.softmax(59, 18710),
        "box bins 10105x4x8": lambda: cases.softmax(10105, 4, 8),
        "segments 21x256x256": lambda: cases.softmax(1, 21, 256, 256, axis=1),
    },
    "sequence_softmax": {"4000 lists of 1-50": lambda: cases.sequence_softmax(4000, 50)},
    "crop": {"3x640x640 of 1080p": lambda: cases.centre_crop([3, 1080, 1920], [3, 640, 640])},
    "matrix_nms": {
        "80 classes, 8400 boxes": lambda: cases.detections(80, 8400, objects=30),
        "1 class, 4420 boxes": lambda: cases.detections(1, 4420, objects=12),
    },
}
