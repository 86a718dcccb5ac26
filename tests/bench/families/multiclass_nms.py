from functools import partial

from bench import data, peers
from bench.families.matrix_nms import DETECTORS, KEEP_TOP_K, NMS_TOP_K, THRESHOLD, stand_in
from bench.row import Row

IOU = 0.5


def rows():
    for file, item, classes, count, normalized in DETECTORS:
        batch, source = data.workload(file, otherwise=partial(stand_in, classes, count, normalized))
        yield Row(
            "multiclass_nms3",
            f"{file}, {item} 1",
            {"BBoxes": batch["BBoxes"][1:2], "Scores": batch["Scores"][1:2]},
            {
                "score_threshold": THRESHOLD,
                "nms_top_k": NMS_TOP_K,
                "keep_top_k": KEEP_TOP_K,
                "nms_threshold": IOU,
                "background_label": -1,
                "normalized": normalized,
            },
            peers=[peers.paddle(on_paddle, normalized)],
            data=source,
        )


def on_paddle(paddle, normalized, BBoxes, Scores):
    return paddle._C_ops.multiclass_nms3(
        BBoxes, Scores, None, THRESHOLD, NMS_TOP_K, KEEP_TOP_K, IOU, normalized, 1.0, -1
    )
