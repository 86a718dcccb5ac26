from functools import partial

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._cells import INPUT_SIZE, TRANSFORM, check_grid, checked_transform
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import WORK_LIMIT, Output, Plan
from lodserve_kernels.signature import ANY_DEPTH, Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor, trusted_tensor

_BYTES_PER_CELL = 16


@operator(
    inputs=[
        Slot("Prototypes", "`[N, D, h, w]`.", rank=(4, 4)),
        Slot("Coefficients", "`[K, D]`: each box's weights for the prototypes.", rank=(2, 2)),
        Slot(
            "Boxes",
            "`[K, 4]` or `[K, 6]`: rows that end in (x1, y1, x2, y2), in source pixels.",
            rank=(2, 2),
            steers=True,
            usual_levels=1,
        ),
        TRANSFORM,
    ],
    outputs=[
        Slot("Out", "The row of `Boxes` for each mask.", rank=(2, 2), lod_levels=(1, ANY_DEPTH[1])),
        Slot(
            "Masks",
            "`[R, 3]`: runs of pixels, as (y, x_start, x_end), by rising y and then x. "
            "`x_end` is the first pixel after the run.",
            ("int32",),
            rank=(2, 2),
            lod_levels=(2, ANY_DEPTH[1] + 1),
        ),
    ],
    attrs=[
        INPUT_SIZE,
        Attr("drop_empty", bool, "Leaves out each box whose mask has no pixel.", False),
        Attr(
            "max_runs",
            int,
            "A call with more runs is refused. This caps the memory that is set aside, at 12 "
            "bytes for each run.",
            5_000_000,
            minimum=0,
        ),
    ],
    lod="The last level of `Boxes` has a sequence for each image; one image needs none. Outputs "
    "keep the outer levels, and then group boxes by image. `Masks` adds a level of runs by box.",
    example=Example(
        {
            "Prototypes": [[[[-1.0, 1.0], [1.0, 1.0]]]],
            "Coefficients": [[2.0]],
            "Boxes": [[0.0, 0.0, 4.0, 3.0]],
            "Transform": [[1.0, 1.0, 0.0, 0.0, 4.0, 4.0]],
        },
        {"input_size": [4, 4]},
    ),
    origins=copied("Boxes"),
)
def decode_masks(
    *,
    Prototypes: Tensor,
    Coefficients: Tensor,
    Boxes: Tensor,
    Transform: Tensor,
    input_size: list[int],
    drop_empty: bool,
    max_runs: int,
) -> Plan:
    """Makes each box's mask from prototypes, as in YOLACT and YOLO, as runs of source pixels.

    The prototypes are summed with the box's coefficients, and resized bilinearly to the source,
    without the padding. The mask is the pixels with `x1 <= x < x2` and `y1 <= y < y2` where that
    sum is above 0. NaN is the lowest sum, and a box with a NaN has an empty mask.
    """
    prototypes, coefficients, boxes = Prototypes.data, Coefficients.data, Boxes.data
    check_grid("Prototypes", prototypes, input_size)
    _check_rows(prototypes, coefficients, Boxes)
    images, width = len(prototypes), prototypes.shape[3]
    transform = checked_transform(Transform.data, "Prototypes", images)
    offsets = Boxes.lod[-1] if Boxes.lod else None
    placed = (prototypes.shape, boxes, *boxes.shape, offsets, transform, input_size)
    # Each frame's boxes need a new plan, so the bound comes from a kernel: NumPy is too slow.
    most_runs = np.empty(1, np.int64)
    isa.call_kernel("bound_mask_runs", (most_runs, *placed))
    capacity = min(most_runs.item(), max_runs)
    outputs = {
        "Out": Output(boxes.shape),
        "Masks": Output((capacity, 3), "int32"),
        "BoxLoD": Output((images + 1,), "int64"),
        "RunLoD": Output((len(boxes) + 1,), "int64"),
    }
    return Plan(
        outputs,
        "decode_masks",
        (prototypes, coefficients, *placed, drop_empty, capacity, WORK_LIMIT),
        partial(_cut, max_runs, Boxes.lod[:-1]),
        scratch=_BYTES_PER_CELL * width if images else 0,
        finish_is_reusable=True,
    )


def _check_rows(prototypes: Array, coefficients: Array, boxes: Tensor) -> None:
    images, depth = prototypes.shape[:2]
    count, columns = boxes.data.shape
    if columns not in (4, 6):
        raise InvalidArgumentError(
            f"Boxes has shape {[count, columns]}, but must be [K, 4] or [K, 6]"
        )
    if coefficients.shape != (count, depth):
        raise InvalidArgumentError(
            f"Coefficients has shape {list(coefficients.shape)}, but must be {[count, depth]}: "
            "a row for each box, and a column for each prototype"
        )
    sequences = len(boxes.lod[-1]) - 1 if boxes.lod else 1
    if sequences != images:
        found = f"{sequences} sequences" if boxes.lod else "no LoD"
        raise InvalidArgumentError(
            f"Boxes has {found}, but needs one sequence for each image of Prototypes ({images})"
        )


def _cut(
    max_runs: int, outer: Lod, boxes: Array, runs: Array, by_image: Array, by_box: Array
) -> dict[str, Tensor]:
    kept = by_image.item(-1)
    count = by_box.item(kept)
    if count > len(runs):
        raise TooLargeError(
            f"the masks have {count} runs, more than max_runs allows ({max_runs}); "
            "keep fewer boxes, or raise max_runs"
        )
    # A view would keep the whole buffer alive.
    lod = (by_image, by_box[: kept + 1].copy())
    for level in lod:
        level.setflags(write=False)
    return {
        "Out": trusted_tensor(boxes[:kept].copy(), (*outer, by_image)),
        "Masks": trusted_tensor(runs[:count].copy(), (*outer, *lod)),
    }
