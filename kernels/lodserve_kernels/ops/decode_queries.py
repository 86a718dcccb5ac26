from collections.abc import Mapping
from typing import Any

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _detections, _heads
from lodserve_kernels.origins import Chosen
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

# In the order of the kernel's enumeration.
_STYLES = ("softmax", "sigmoid", "probabilities", "rows")
_LOGIT_STYLES = _STYLES[:2]


def _origins(call: Mapping[str, Any]) -> dict[str, Chosen]:
    if call["style"] == "rows":
        return {}
    if call["style"] == "probabilities":
        return {"Out": Chosen("X", 2, column=0, others=4)}
    no_object = call["X"].data.shape[2] - 1 if call["style"] == "softmax" else None
    return {"Out": Chosen("X", 2, column=0, background=no_object)}


@operator(
    inputs=[
        Slot("X", "`[N, M, ...]`: a row for each query, as `style` says.", rank=(3, 3)),
        Slot("Boxes", "`[N, M, 4]`, where `X` holds logits.", rank=(3, 3), optional=True),
    ],
    outputs=_detections.output_slots("RoisNum"),
    attrs=[
        Attr("style", str, "What a row of `X` holds.", choices=_STYLES),
        _heads.INPUT_SIZE,
        Attr("score_threshold", float, "Only a detection that scores above this is kept.", 0.5),
        Attr("keep_top_k", int, "The most detections for each image; -1 for no limit.", 300),
    ],
    lod=_detections.LOD,
    example=Example(
        {"X": [[[3.0, 0.0, 1.0], [0.0, 1.0, 3.0]]], "Boxes": [[[0.5, 0.5, 0.25, 0.5]] * 2]},
        {"style": "softmax", "input_size": [480, 640]},
    ),
    origins=_origins,
)
def decode_queries(
    *,
    X: Tensor,
    Boxes: Tensor | None,
    style: str,
    input_size: list[int],
    score_threshold: float,
    keep_top_k: int,
) -> Plan:
    """Turns the queries of a DETR into detections, best first. They need no NMS.

    A query's box is its centre x, centre y, width and height, as shares of `input_size`. `Out` has
    corners in the input's pixels, not clipped. A NaN score is never kept. Ties go to the lower
    query, then the lower class.

    - `"softmax"` (DETR, YOLOS): a row is `C + 1` logits, of which the last means no object. A query
      gives its best other class, with that class's probability.
    - `"sigmoid"` (RT-DETR, D-FINE, RF-DETR): a row is `C` logits. Every class of every query
      competes, by its logit, so a box can appear with several classes.
    - `"probabilities"` (older RT-DETR exports of Ultralytics): a row is the box and `C` scores. A
      query gives its best class.
    - `"rows"` (newer ones): a row is the box, a score and a class.
    """
    x = X.data
    images, queries, width = x.shape
    if style == "rows" and width != 6:
        raise InvalidArgumentError(f"X has shape {list(x.shape)}, but style 'rows' needs [N, M, 6]")
    others = {"softmax": 1, "sigmoid": 0, "probabilities": 4, "rows": 5}[style]
    classes = _heads.count_classes(x.shape, style, 3, 2, others)
    if style not in _LOGIT_STYLES:
        if Boxes is not None:
            raise InvalidArgumentError(f"Boxes is given, but style {style!r} has its boxes in X")
    elif Boxes is None:
        raise InvalidArgumentError(f"Boxes is missing, but style {style!r} needs it")
    elif Boxes.data.shape != (images, queries, 4):
        raise InvalidArgumentError(
            f"Boxes has shape {list(Boxes.data.shape)}, but must be {[images, queries, 4]}: "
            "a box for each row of X"
        )
    boxes = None if Boxes is None else Boxes.data
    args = (boxes, _STYLES.index(style), *_heads.height_and_width(input_size), score_threshold)
    count = queries * classes if style == "sigmoid" else queries
    return _detections.plan_best_rows("decode_queries", x, count, keep_top_k, args)
