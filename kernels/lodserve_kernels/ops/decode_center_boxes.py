from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _heads
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "The model's output, laid out as `style` says.", rank=(3, 3))],
    outputs=_heads.OUTPUTS,
    attrs=[
        Attr("style", str, "The layout of `X`.", choices=("yolov5", "yolov8")),
        _heads.EXTRA,
        Attr(
            "best_class", bool, "Keeps only each box's best score, and sets its others to 0.", False
        ),
    ],
    lod=_heads.LOD,
    example=Example({"X": [[[50.0, 40.0, 20.0, 10.0, 0.5, 0.25, 1.0]]]}, {"style": "yolov5"}),
)
def decode_center_boxes(X: Tensor, style: str, extra: int, best_class: bool) -> Plan:
    """Splits the output of a YOLOv5 or YOLOv8 export into boxes and scores for NMS.

    Each prediction starts with its centre x, centre y, width and height in pixels. Boxes are not
    clipped.

    - `"yolov5"`: `X` is `[N, M, 5 + C]`. The objectness and the class probabilities follow the box,
      and a score is their product.
    - `"yolov8"`: `X` is `[N, 4 + C, M]`. The scores follow the box, and are copied.

    With `best_class`, a tie goes to the lower class, and NaN is never the best.
    """
    shape = X.data.shape
    axis, others = (2, 5) if style == "yolov5" else (1, 4)
    classes = _heads.count_classes(shape, style, 3, axis, others + extra)
    outputs = _heads.outputs(shape[0], classes, shape[3 - axis])
    return Plan(outputs, f"decode_{style}", (X.data, shape, classes, best_class))
