from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _detections, _heads
from lodserve_kernels.origins import Chosen
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, trusted_tensor

# In the order of the kernel's enumeration.
_STYLES = ("boxes", "yolov8", "rows")


def _origins(call: Mapping[str, Any]) -> dict[str, Chosen]:
    if call["style"] == "yolov8":
        return {"Out": Chosen("X", 1, column=0, others=5)}
    return {"Out": Chosen("Scores", 1, column=0)} if call["style"] == "boxes" else {}


@operator(
    inputs=[
        Slot("X", "M boxes for each image, laid out as `style` says.", rank=(3, 3)),
        Slot("Scores", "`[N, C, M]`: each class's score for each box.", rank=(3, 3), optional=True),
    ],
    outputs=[
        *_detections.output_slots("RoisNum"),
        Slot("Corners", "`[K, 4, 2]`: each box's corners.", rank=(3, 3), lod_levels=(1, 1)),
    ],
    attrs=[
        Attr("style", str, "The layout of `X`.", "boxes", choices=_STYLES),
        Attr("score_threshold", float, "Only a box that scores above this is a candidate."),
        Attr("keep_top_k", int, "The most detections for each image; -1 for no limit.", 300),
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
            "X": [[[9.0, 9.0, 8.0, 2.0, angle] for angle in (0.0, 0.1, 1.5)]],
            "Scores": [[[0.9, 0.8, 0.7]]],
        },
        {"score_threshold": 0.1},
    ),
    origins=_origins,
)
def rotated_nms(
    *,
    X: Tensor,
    Scores: Tensor | None,
    style: str,
    score_threshold: float,
    keep_top_k: int,
    nms_threshold: float,
    iou: str,
    method: str,
) -> Plan:
    """Drops rotated boxes that overlap better ones of their class, and keeps the best.

    A box is its centre x, centre y, width, height and angle.

    - `"boxes"`: `X` is `[N, M, 5]`. Every class in `Scores` competes.
    - `"yolov8"`: `X` is `[N, 4 + C + 1, M]`, with the classes' scores before the angle. A box
      competes with its best class alone.
    - `"rows"`: `X` is `[N, M, 7]`, with a score and a class before the angle, as end-to-end YOLO
      exports and those with NMS inside give.

    The angle is in radians, and turns the x axis towards the y axis: clockwise in an image. Before
    it turns, a box's `Corners` are the bottom right, top right, top left and bottom left. `Out` has
    their upright hull. Each image's rows are best first, and equal scores keep the inputs' order.

    - `iou = "polygon"` divides the shared area by the joint one. Below 0.00001 it counts as 0.
    - `iou = "probabilistic"` is 1 minus the Hellinger distance between two Gaussians, each with the
      mean and covariance of its box's area.
    - With `method = "greedy"`, only kept boxes drop others. With `"fast"`, every better candidate
      does, as in Fast NMS.

    The defaults are the method of OpenCV's `NMSBoxesRotated`, which takes degrees. Ultralytics uses
    `"probabilistic"` and `"fast"`. A box overlaps nothing unless its numbers are finite and its
    sides positive. A NaN score is never a candidate.
    """
    x = X.data
    if style != "yolov8" and x.shape[2] != (width := 5 if style == "boxes" else 7):
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but style {style!r} needs [N, M, {width}]"
        )
    if style == "boxes":
        scores = _checked_scores(Scores, x)
        classes, count = scores.shape[1], scores.shape[1] * x.shape[1]
    elif Scores is not None:
        raise InvalidArgumentError(f"Scores is given, but style {style!r} has its scores in X")
    elif style == "yolov8":
        scores, classes, count = x, _heads.count_classes(x.shape, style, 3, 1, 5), x.shape[2]
    else:
        scores, classes, count = x, x.shape[1], x.shape[1]
    args = (x, _STYLES.index(style), score_threshold, nms_threshold)
    plan = _detections.plan_best_rows(
        "rotated_nms", scores, count, keep_top_k, (*args, iou == "polygon", method == "greedy")
    )
    assert plan.finish is not None
    return replace(
        plan,
        outputs={"Corners": Output((plan.outputs["Out"].shape[0], 4, 2)), **plan.outputs},
        finish=partial(_cut_corners, plan.finish),
        scratch=_detections.BYTES_PER_CLASS * classes if scores.size else 0,
    )


def _checked_scores(scores: Tensor | None, boxes: Array) -> Array:
    if scores is None:
        raise InvalidArgumentError("Scores is missing, but style 'boxes' needs it")
    if scores.data.shape[::2] != boxes.shape[:2]:
        raise InvalidArgumentError(
            f"X has shape {list(boxes.shape)} and Scores {list(scores.data.shape)}, "
            "but they must be [N, M, 5] and [N, C, M]"
        )
    return scores.data


def _cut_corners(
    cut: Callable[..., dict[str, Tensor]], corners: Array, *others: Array
) -> dict[str, Tensor]:
    results = cut(*others)
    rows = results["Out"]
    return {**results, "Corners": trusted_tensor(corners[: len(rows.data)].copy(), rows.lod)}
