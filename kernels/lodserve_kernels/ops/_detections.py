"""What the NMS operators share: slots, attributes, shape checks and the cut to the kept rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from lodserve_kernels import compiled
from lodserve_kernels.ops._cutting import first_rows
from lodserve_kernels.ops._lengths import greatest, lengths_of
from lodserve_kernels.origins import Chosen
from lodserve_kernels.plan import WORK_LIMIT, Output, Plan
from lodserve_kernels.signature import Attr, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor

_INT32_MAX = 2**31 - 1
BYTES_PER_CLASS = 448  # A class's first box takes a whole block of the widest vectors.

INPUTS = (
    Slot(
        "BBoxes",
        "`[N, M, 4]`: each image's boxes, as (x1, y1, x2, y2).",
        rank=(3, 3),
        unrounded=True,
    ),
    Slot("Scores", "`[N, C, M]`: each class's score for each box.", rank=(3, 3), unrounded=True),
)
ATTRS = (
    Attr("score_threshold", float, "Only a box that scores above this is a candidate."),
    Attr("nms_top_k", int, "The most candidates for each class; -1 for no limit."),
    Attr("keep_top_k", int, "The most detections for each image; -1 for no limit."),
    Attr("background_label", int, "The class to leave out; -1 for none.", 0),
    Attr("normalized", bool, "If false, boxes are in pixels and sides are 1 longer.", True),
)
LOD = "`Out` and `Index` get one level, with a sequence for each image."


def output_slots(counts_name: str) -> tuple[Slot, ...]:
    return (
        Slot("Out", "`[K, 6]`: (class, score, x1, y1, x2, y2).", rank=(2, 2), lod_levels=(1, 1)),
        Slot("Index", "`[K, 1]`: `image * M + box`.", ("int32",), rank=(2, 2), lod_levels=(1, 1)),
        Slot(counts_name, "`[N]`: the number of rows for each image.", ("int32",), rank=(1, 1)),
    )


def origins(call: Mapping[str, Any]) -> dict[str, Chosen]:
    return {"Out": Chosen("Scores", 1, column=0, background=call["background_label"])}


def plan_detections(
    kernel: str,
    counts_name: str,
    boxes: Array,
    scores: Array,
    *,
    background_label: int,
    nms_top_k: int,
    keep_top_k: int,
    args: tuple[object, ...],
) -> Plan:
    """Plans a kernel that fills a `Detections` (detection/detections.h). It gets `args` last."""
    _check_shapes(boxes, scores)
    images, classes, count = shape = scores.shape
    per_class = _at_most(nms_top_k, count)
    per_image = _at_most(keep_top_k, per_class * (classes - (0 <= background_label < classes)))
    if not images:
        per_image = 0
    args = (boxes, scores, shape, background_label, per_class, per_image, *args, WORK_LIMIT)
    scratch = BYTES_PER_CLASS * classes if scores.size else 0
    return _plan(kernel, counts_name, images, images * per_image, args, scratch)


def plan_ragged_detections(
    kernel: str,
    counts_name: str,
    boxes: Array,
    scores: Array,
    offsets: Array,
    *,
    background_label: int,
    nms_top_k: int,
    keep_top_k: int,
    args: tuple[object, ...],
) -> Plan:
    """The same for `[M, C]` scores, whose rows `offsets` assigns to images.

    Before `args`, the kernel gets `offsets` and the first output row of each image.
    """
    lengths, classes = lengths_of(offsets), scores.shape[1]
    longest = greatest(lengths)
    wanted = classes - (0 <= background_label < classes)
    per_class = _at_most(nms_top_k, longest)
    per_image = _at_most(keep_top_k, per_class * wanted)
    starts = np.zeros(len(offsets), np.int64)
    np.minimum(np.minimum(lengths, per_class) * wanted, per_image).cumsum(out=starts[1:])
    shape, limits = (len(lengths), classes, longest), (background_label, per_class, per_image)
    args = (boxes, scores, shape, *limits, offsets, starts, *args, WORK_LIMIT)
    scratch = BYTES_PER_CLASS * classes if scores.size else 0
    return _plan(kernel, counts_name, len(lengths), starts.item(-1), args, scratch)


def plan_best_rows(
    kernel: str, scores: Array, count: int, keep_top_k: int, args: tuple[object, ...]
) -> Plan:
    """The same for a kernel that chooses among `count` rows of each image.

    Before `args`, the kernel gets `scores`, their shape and the most rows that an image may keep.
    """
    if scores.size > _INT32_MAX:
        raise _too_many(scores, scores.size, "values")
    images = len(scores)
    per_image = _at_most(keep_top_k, count) if images else 0
    args = (scores, scores.shape, per_image, *args, WORK_LIMIT)
    return _plan(kernel, "RoisNum", images, images * per_image, args, 0)


def check_boxes_per_class(boxes: Array, scores: Array) -> None:
    if boxes.shape != (*scores.shape, 4):
        raise InvalidArgumentError(
            f"BBoxes has shape {list(boxes.shape)} and Scores {list(scores.shape)}, "
            "but they must be [M, C, 4] and [M, C], or [N, M, 4] and [N, C, M]"
        )
    if scores.size > _INT32_MAX:
        raise _too_many(scores, scores.size, "boxes in the batch")


def _plan(
    kernel: str, counts_name: str, images: int, rows: int, args: tuple[object, ...], scratch: int
) -> Plan:
    outputs = {
        "Out": Output((rows, 6)),
        "Index": Output((rows, 1), "int32"),
        counts_name: Output((images,), "int32"),
        # As a buffer it counts against the output limit: an empty input can claim any batch size.
        "LoD": Output((images + 1,), "int64"),
    }
    plan = Plan(outputs, kernel, args, partial(_cut, counts_name))
    plan.scratch, plan.finish_is_reusable = scratch, True
    return plan


def _at_most(top_k: int, count: int) -> int:
    return count if top_k < 0 else min(top_k, count)


def _check_shapes(boxes: Array, scores: Array) -> None:
    images, classes, count = scores.shape
    if boxes.shape != (images, count, 4):
        if boxes.shape[2] != 4:
            rule = "a box must have 4 coordinates"
        elif boxes.shape[0] != images:
            rule = "their batch sizes (dimension 0) must be equal"
        else:
            rule = "they must be [N, M, 4] and [N, C, M], with the same number of boxes M"
            if boxes.shape[1] == classes:
                rule += "; swap the last two axes of Scores"
        raise InvalidArgumentError(
            f"BBoxes has shape {list(boxes.shape)} and Scores {list(scores.shape)}, but {rule}"
        )
    if scores.size > _INT32_MAX:
        for total, what in ((images, "boxes in the batch"), (classes, "scores for each image")):
            if total * count > _INT32_MAX:
                raise _too_many(scores, total * count, what)


def _too_many(scores: Array, count: int, what: str) -> TooLargeError:
    return TooLargeError(
        f"Scores of shape {list(scores.shape)} has {count} {what}, "
        f"but int32 outputs can count at most {_INT32_MAX}"
    )


def _cut(
    counts_name: str, rows: Array, indices: Array, counts: Array, offsets: Array
) -> dict[str, Tensor]:
    offsets.setflags(write=False)
    kept, lod = offsets.item(-1), (offsets,)
    return {
        "Out": compiled.tensor_of(first_rows(rows, kept), lod),
        "Index": compiled.tensor_of(first_rows(indices, kept), lod),
        counts_name: compiled.tensor_of(counts, ()),
    }
