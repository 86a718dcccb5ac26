"""Which image each row of a list of boxes belongs to."""

import numpy as np

from lodserve_kernels.signature import Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


def rois_num_slot(doc: str) -> Slot:
    return Slot("RoisNum", doc, ("int32",), rank=(1, 1), optional=True)


def image_offsets(name: str, boxes: Tensor, rois_num: Tensor | None) -> Array:
    """Offsets into the rows of input `name`: from `RoisNum`, else from its last LoD level."""
    if rois_num is None:
        if not boxes.lod:
            raise InvalidArgumentError(
                f"missing input RoisNum, or a LoD on {name}, to tell which image each row is of"
            )
        return boxes.lod[-1]
    counts = rois_num.data
    if counts.min(initial=0) < 0:
        image = counts.argmin()
        raise InvalidArgumentError(f"RoisNum[{image}] = {counts[image]}, but must be at least 0")
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:], dtype=np.int64)
    if offsets[-1] != len(boxes.data):
        raise InvalidArgumentError(
            f"RoisNum sums to {offsets[-1]}, but must sum to the rows of {name} ({len(boxes.data)})"
        )
    return offsets
