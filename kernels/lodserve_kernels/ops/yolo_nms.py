from dataclasses import replace

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _detections, _heads
from lodserve_kernels.origins import Chosen
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot(
            "X",
            "`[N, 4 + C + extra, M]`: centre x, centre y, width, height, and each class's score.",
            rank=(3, 3),
        )
    ],
    outputs=_detections.output_slots("RoisNum"),
    attrs=[
        Attr("score_threshold", float, "Only a box that scores above this is a candidate.", 0.25),
        Attr("nms_threshold", float, "The largest IoU that a box may have with a kept one.", 0.7),
        Attr("keep_top_k", int, "The most detections for each image; -1 for no limit.", 300),
        _heads.EXTRA,
    ],
    lod=_detections.LOD,
    example=Example({"X": [[[50.0, 51.0], [40.0, 40.0], [20.0, 20.0], [10.0, 10.0], [0.5, 0.75]]]}),
    origins=lambda call: {"Out": Chosen("X", 1, column=0, others=4 + call["extra"])},
)
def yolo_nms(
    X: Tensor, score_threshold: float, nms_threshold: float, keep_top_k: int, extra: int
) -> Plan:
    """Turns the output of YOLOv8 or a later YOLO into detections, best first.

    It keeps the boxes that `decode_center_boxes` with `best_class`, and then `multiclass_nms3`,
    would keep. It is faster than they are, since it decodes only the boxes that pass
    `score_threshold`. Equal scores go to the lower box. The defaults are those of Ultralytics.
    """
    x = X.data
    classes = _heads.count_classes(x.shape, "yolov8", 3, 1, 4 + extra)
    args = (classes, score_threshold, nms_threshold)
    plan = _detections.plan_best_rows("yolo_nms", x, x.shape[2], keep_top_k, args)
    return replace(plan, scratch=_detections.BYTES_PER_CLASS * classes if x.size else 0)
