from collections.abc import Callable
from functools import partial

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _detections
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor, trusted_tensor


@operator(
    inputs=[
        Slot("BBoxes", "`[N, M, 5]`: (centre x, centre y, width, height, angle).", rank=(3, 3)),
        Slot("Scores", "`[N, C, M]`: each class's score for each box.", rank=(3, 3)),
    ],
    outputs=[
        *_detections.output_slots("RoisNum"),
        Slot("Corners", "`[K, 4, 2]`: each box's corners.", rank=(3, 3), lod_levels=(1, 1)),
    ],
    attrs=[
        Attr("score_threshold", float, "Only a box that scores above this is a candidate."),
        Attr("nms_top_k", int, "The most candidates for each class; -1 for no limit.", -1),
        Attr("keep_top_k", int, "The most detections for each image; -1 for no limit.", 300),
        Attr("background_label", int, "The class to leave out; -1 for none.", -1),
        Attr(
            "nms_threshold",
            float,
            "The largest IoU that a box may have with a better one. With 1, all boxes stay.",
            0.3,
            minimum=0,
            maximum=1,
        ),
        Attr(
            "iou", str, "How overlap is measured.", "polygon", choices=("polygon", "probabilistic")
        ),
        Attr("method", str, "Which boxes drop others.", "greedy", choices=("greedy", "fast")),
    ],
    lod="`Out`, `Index` and `Corners` get one level, with a sequence for each image.",
    example=Example(
        {
            "BBoxes": [[[9.0, 9.0, 8.0, 2.0, angle] for angle in (0.0, 0.1, 1.5)]],
            "Scores": [[[0.9, 0.8, 0.7]]],
        },
        {"score_threshold": 0.1},
    ),
    origins=_detections.origins,
)
def rotated_nms(
    *,
    BBoxes: Tensor,
    Scores: Tensor,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    background_label: int,
    nms_threshold: float,
    iou: str,
    method: str,
) -> Plan:
    """Drops rotated boxes that overlap better ones of their class, and keeps the best.

    The angle is in radians, and turns the x axis towards the y axis: clockwise in an image. Before
    it turns, a box's `Corners` are the bottom right, top right, top left and bottom left. `Out` has
    their upright hull. Each image's rows are best first; ties go to the lower class, then box.

    - `iou = "polygon"` divides the shared area by the joint one. Below 0.00001 it counts as 0.
    - `iou = "probabilistic"` is 1 minus the Hellinger distance between two Gaussians, each with the
      mean and covariance of its box's area.
    - With `method = "greedy"`, only kept boxes drop others. With `"fast"`, every better candidate
      does, as in Fast NMS.

    The defaults are the method of OpenCV's `NMSBoxesRotated`, which takes degrees. Ultralytics uses
    `"probabilistic"` and `"fast"`. A box overlaps nothing unless its numbers are finite and its
    sides positive. A NaN score is never a candidate.
    """
    plan = _detections.plan_detections(
        "rotated_nms",
        "RoisNum",
        BBoxes.data,
        Scores.data,
        background_label=background_label,
        nms_top_k=nms_top_k,
        keep_top_k=keep_top_k,
        args=(score_threshold, nms_threshold, iou == "polygon", method == "greedy"),
        box_size=5,
    )
    assert plan.finish is not None
    plan.outputs = {"Corners": Output((plan.outputs["Out"].shape[0], 4, 2)), **plan.outputs}
    plan.finish = partial(_cut_corners, plan.finish)
    return plan


def _cut_corners(
    cut: Callable[..., dict[str, Tensor]], corners: Array, *others: Array
) -> dict[str, Tensor]:
    results = cut(*others)
    rows = results["Out"]
    return {**results, "Corners": trusted_tensor(corners[: len(rows.data)].copy(), rows.lod)}
