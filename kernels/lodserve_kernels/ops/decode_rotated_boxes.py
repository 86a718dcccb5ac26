from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _heads
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "The model's output, laid out as `style` says.", rank=(3, 3))],
    outputs=[
        Slot("BBoxes", "`[N, M, 5]`: (centre x, centre y, width, height, angle).", rank=(3, 3)),
        _heads.OUTPUTS[1],
    ],
    attrs=[
        Attr("style", str, "The layout of `X`.", choices=("yolov8", "rows")),
        Attr("class_num", int, "`C`, the number of classes.", minimum=1, maximum=1 << 24),
    ],
    lod=_heads.LOD,
    example=Example(
        {"X": [[[50.0, 40.0, 20.0, 10.0, 0.75, 1.0, 0.5]]]}, {"style": "rows", "class_num": 2}
    ),
)
def decode_rotated_boxes(X: Tensor, style: str, class_num: int) -> Plan:
    """Splits the output of a YOLO export for rotated boxes into boxes and scores for `rotated_nms`.

    Each prediction starts with its centre x, centre y, width and height, and ends with its angle.
    It keeps the score of one class, and has 0 for the others.

    - `"yolov8"`: `X` is `[N, 4 + C + 1, M]`, with a score for each class. The best one is kept if
      it is positive. Ties go to the lower class, and NaN is passed over.
    - `"rows"`: `X` is `[N, M, 7]`, with a score and a class, as end-to-end exports and those with
      NMS inside give. A class that is not a whole number below `C` keeps no score.
    """
    shape = X.data.shape
    axis, channels = (1, class_num + 5) if style == "yolov8" else (2, 7)
    if shape[axis] != channels:
        layout = ["N", "M"]
        layout.insert(axis, str(channels))
        raise InvalidArgumentError(
            f"X has shape {list(shape)}, but style {style!r} with class_num = {class_num} "
            f"needs [{', '.join(layout)}]"
        )
    images, count = shape[0], shape[3 - axis]
    outputs = {"BBoxes": Output((images, count, 5)), "Scores": Output((images, class_num, count))}
    return Plan(outputs, f"decode_rotated_{style}", (X.data, images, class_num, count))
