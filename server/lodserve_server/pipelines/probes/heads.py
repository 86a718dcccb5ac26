"""Notices a detector's output that does not have the layout which its decoding step is set to."""

from collections.abc import Iterator

from lodserve_proto.tensor import Tensor
from lodserve_server.pipelines.step import Trace
from lodserve_server.pipelines.steps.operator import OperatorStep

_DECODERS = ("decode_center_boxes", "yolo_nms")
# A row of a finished detection has a box, a score and a class, and may have an angle.
_FINISHED_WIDTHS = (6, 7)
# A head has far more predictions than channels. This many times fewer means swapped axes.
_SWAPPED = 10


def misread_heads(trace: Trace) -> Iterator[str]:
    for name, step in trace.steps.items():
        if isinstance(step, OperatorStep) and step.operator.signature.name in _DECODERS:
            head = trace.values.get(str(step.reads["X"]))
            style = step.attrs.given(trace.run.arguments).get("style", "yolov8")
            if isinstance(head, Tensor) and (problem := _misreading(head.data.shape, str(style))):
                yield f"step {name}: {problem}"


def _misreading(shape: tuple[int, ...], style: str) -> str | None:
    _, rows, columns = shape
    is_v8 = style == "yolov8"
    channels, predictions = (rows, columns) if is_v8 else (columns, rows)
    read = f'style = "{style}" reads {list(shape)} as {channels - (4 if is_v8 else 5)} classes'
    # Such exports keep a round number of rows, such as 300, which a grid's cells rarely add up to.
    is_capped = rows % 50 == 0 and rows <= 1000
    if is_capped and (columns in _FINISHED_WIDTHS or (is_v8 and columns < rows)):
        return (
            f"{read}, but that is the shape of an end-to-end export, with NMS inside: each row is "
            "already x1, y1, x2, y2, score, class. `lodserve init` writes the steps for it"
        )
    if channels > _SWAPPED * predictions:
        other = "yolov5" if is_v8 else "yolov8"
        return f'{read} and only {predictions} predictions; its layout looks like "{other}"'
    return None
