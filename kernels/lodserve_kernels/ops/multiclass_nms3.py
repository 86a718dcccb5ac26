from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _detections
from lodserve_kernels.ops._rois import image_offsets, rois_num_slot
from lodserve_kernels.ops._rounding import keeping_order, rounded_boxes
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot(
            "BBoxes",
            "`[N, M, 4]`, or `[M, C, 4]`: boxes as (x1, y1, x2, y2).",
            rank=(3, 3),
            unrounded=True,
        ),
        Slot(
            "Scores",
            "`[N, C, M]`, or `[M, C]`: each class's score for each box.",
            rank=(2, 3),
            unrounded=True,
        ),
        rois_num_slot("`[N]`: the rows of each image, where `Scores` is `[M, C]`."),
    ],
    outputs=_detections.output_slots("NmsRoisNum"),
    attrs=[
        *_detections.ATTRS,
        Attr("nms_threshold", float, "The largest IoU that a box may have with a kept one.", 0.3),
        Attr("nms_eta", float, "Below 1, it lowers `nms_threshold` as boxes are kept.", 1.0),
        Attr(
            "whole_pixels",
            bool,
            "For the IoU, cuts the fractions off x1, y1 and the sides, as OpenCV's `Rect` does.",
            False,
        ),
    ],
    lod=f"{_detections.LOD} The last level of `BBoxes` can stand in for `RoisNum`.",
    example=Example(
        {
            "BBoxes": [[[0.0, 0.0, 0.5, 0.5], [0.0, 0.0, 0.5, 0.4], [0.5, 0.5, 1.0, 1.0]]],
            "Scores": [[[0.9, 0.8, 0.7]]],
        },
        {"score_threshold": 0.1, "nms_top_k": 400, "keep_top_k": 100, "background_label": -1},
    ),
    origins=_detections.origins,
)
def multiclass_nms3(
    *,
    BBoxes: Tensor,
    Scores: Tensor,
    RoisNum: Tensor | None,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    background_label: int,
    normalized: bool,
    nms_threshold: float,
    nms_eta: float,
    whole_pixels: bool,
) -> Plan:
    """Drops boxes that overlap better ones of their class, and keeps the best.

    A class's candidates are taken best first. One is kept if its IoU with every box kept so far is
    at most the threshold, which a NaN IoU is not. After each kept box, a threshold above 0.5 is
    multiplied by `nms_eta` if that is below 1. Ties go to the lower class, then the lower box. A
    NaN score is never a candidate. Each image's rows are ordered by class, then best first.

    With `Scores` of `[M, C]`, each class has boxes of its own, and the images' rows follow one
    another. Results are then ordered by class and input row, and `Index` is `row * C + class`.

    Class 0 is left out unless you set `background_label`. The output limit applies to the most
    rows that `nms_top_k` and `keep_top_k` allow.
    """
    boxes, scores = rounded_boxes("BBoxes", BBoxes.data), Scores.data
    args = (score_threshold, normalized, nms_threshold, nms_eta, whole_pixels)
    limits = {
        "background_label": background_label,
        "nms_top_k": nms_top_k,
        "keep_top_k": keep_top_k,
    }
    if scores.ndim == 2:
        _detections.check_boxes_per_class(boxes, scores)
        offsets = image_offsets("BBoxes", BBoxes, RoisNum)
        plan = _detections.plan_ragged_detections(
            "multiclass_nms", "NmsRoisNum", boxes, scores, offsets, **limits, args=args
        )
    elif RoisNum is not None:
        raise InvalidArgumentError(
            f"Scores has shape {list(scores.shape)}, but must be [M, C] if RoisNum is given"
        )
    else:
        plan = _detections.plan_detections(
            "multiclass_nms", "NmsRoisNum", boxes, scores, **limits, args=(None, None, *args)
        )
    return keeping_order(plan, scores, score_threshold)
