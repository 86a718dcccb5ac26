from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._detections import (
    ATTRS,
    INPUTS,
    LOD,
    origins,
    output_slots,
    plan_detections,
)
from lodserve_kernels.ops._rounding import keeping_order, rounded_boxes
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example
from lodserve_proto.tensor import Tensor


@operator(
    inputs=INPUTS,
    outputs=output_slots("RoisNum"),
    attrs=[
        *ATTRS,
        Attr("post_threshold", float, "A box is kept if its decayed score is above this.", 0.0),
        Attr("use_gaussian", bool, "Gaussian decay in place of linear.", False),
        Attr("gaussian_sigma", float, "Multiplies the exponent: larger decays more.", 2.0),
    ],
    lod=LOD,
    example=Example(
        {
            "BBoxes": [[[0.0, 0.0, 0.5, 0.5], [0.0, 0.0, 0.5, 0.25], [0.5, 0.5, 1.0, 1.0]]],
            "Scores": [[[0.9, 0.8, 0.7]]],
        },
        {"score_threshold": 0.1, "nms_top_k": 400, "keep_top_k": 100, "background_label": -1},
    ),
    origins=origins,
)
def matrix_nms(
    *,
    BBoxes: Tensor,
    Scores: Tensor,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    background_label: int,
    normalized: bool,
    post_threshold: float,
    use_gaussian: bool,
    gaussian_sigma: float,
) -> Plan:
    """Lowers the scores of boxes that overlap better ones, and keeps the best.

    Within a class, let `u` be a candidate's largest IoU with any better one. It gives each worse
    candidate the factor `(1 - iou) / (1 - u)`, or `exp(gaussian_sigma * (u * u - iou * iou))` with
    `use_gaussian`. A score is multiplied by its smallest factor, at most 1. Each image's rows come
    best first; ties go to the lower class, then the lower box. A NaN score is never a candidate.

    Class 0 is left out unless you set `background_label`. The output limit applies to the most
    rows that `nms_top_k` and `keep_top_k` allow.
    """
    plan = plan_detections(
        "matrix_nms",
        "RoisNum",
        rounded_boxes("BBoxes", BBoxes.data),
        Scores.data,
        background_label=background_label,
        nms_top_k=nms_top_k,
        keep_top_k=keep_top_k,
        args=(score_threshold, normalized, post_threshold, use_gaussian, gaussian_sigma),
    )
    return keeping_order(plan, Scores.data, score_threshold)
