"""What the operators share that bring a model's grid of cells back to the source's pixels."""

import numpy as np

from lodserve_kernels.ops._pixels import MAX_SIDE
from lodserve_kernels.signature import Attr, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError

TRANSFORM = Slot("Transform", "`[N, 6]`, as `prepare_image` gives.", rank=(2, 2), steers=True)
INPUT_SIZE = Attr(
    "input_size",
    int,
    "`[height, width]` of the model's input, which the `h` by `w` cells span.",
    is_list=True,
    minimum=1,
    maximum=MAX_SIDE,
)

_MOST = np.finfo(np.float32).max
_LOWEST = np.array([1e-30, 1e-30, -_MOST, -_MOST, 1, 1], np.float32)
_HIGHEST = np.array([_MOST] * 4 + [MAX_SIDE] * 2, np.float32)


def check_grid(name: str, grid: Array, input_size: list[int]) -> None:
    if len(input_size) != 2:
        raise InvalidArgumentError(
            f"input_size has {len(input_size)} entries, but must be [height, width]"
        )
    if 0 in grid.shape[1:]:
        raise InvalidArgumentError(
            f"{name} has shape {list(grid.shape)}, but only its first dimension may be 0"
        )


def checked_transform(given: Array, name: str, images: int) -> Array:
    """Returns a copy, because shared memory could change after the check."""
    if given.shape != (images, 6):
        raise InvalidArgumentError(
            f"Transform has shape {list(given.shape)}, but must be [{images}, 6]: "
            f"a row for each image of {name}"
        )
    transform = given.copy()
    valid = (transform >= _LOWEST) & (transform <= _HIGHEST)
    if not valid.all():
        row = valid.argmin() // 6
        raise InvalidArgumentError(
            f"Transform[{row}] = {transform[row].tolist()}, but needs positive scales, finite "
            f"offsets, and a width and a height from 1 to {MAX_SIDE}"
        )
    return transform
