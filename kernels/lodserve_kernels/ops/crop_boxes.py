import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._pixels import (
    IMAGE,
    MAX_SIDE,
    SCRATCH_PER_IMAGE,
    STEPS_PER_RESIZE,
    STYLE_ATTRS,
    image_shapes,
    style_args,
)
from lodserve_kernels.plan import WORK_LIMIT, Output, Plan
from lodserve_kernels.signature import ANY_DEPTH, Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        IMAGE,
        Slot(
            "Boxes",
            "`[K, 4]` or `[K, 6]`, whose last four columns are `x1, y1, x2, y2` in pixels.",
            rank=(2, 2),
            steers=True,
            usual_levels=1,
        ),
    ],
    outputs=[
        Slot(
            "Out",
            "`[total width, 3, height]`: the columns of every box. Move a sequence's first axis "
            "last to get a model's `[3, height, width]`.",
            rank=(3, 3),
            lod_levels=(2, ANY_DEPTH[1] + 1),
        )
    ],
    attrs=[
        Attr("height", int, "The height of every cut-out.", 48, minimum=1, maximum=MAX_SIDE),
        Attr("max_width", int, "Wider ones are squeezed.", 2048, minimum=1, maximum=MAX_SIDE),
        *STYLE_ATTRS,
    ],
    lod="The last level of `Boxes` has one sequence for each image; a single image needs no LoD. "
    "`Out` keeps the outer levels, and ends in two: images to boxes, and boxes to columns.",
    example=Example(
        {"Image": np.array([[0, 51, 255]], np.uint8), "Boxes": [[1.0, 0.0, 3.0, 1.0]]},
        {"height": 1},
    ),
)
def crop_boxes(
    *,
    Image: list[Tensor],
    Boxes: Tensor,
    height: int,
    max_width: int,
    sampling: str,
    swap_rb: bool,
    scale: float,
    mean: list[float],
    std: list[float],
) -> Plan:
    """Cuts boxes out of images and resizes them to one height, ready for a recogniser.

    A box is widened to whole pixels and clipped to its image. That cut-out of `h` by `w` pixels is
    resized on its own, to `height` by `ceil(height * w / h)`, and normalised. A box gives an empty
    sequence if it has no area, lies outside its image or holds a NaN.
    """
    count, shapes = image_shapes(Image)
    style = style_args(sampling, swap_rb, scale, mean, std)
    boxes = Boxes.data
    if boxes.shape[1] not in (4, 6):
        raise InvalidArgumentError(
            f"Boxes has shape {list(boxes.shape)}, but must be [K, 4] or [K, 6]"
        )
    by_image = _offsets_by_image(Boxes, count)
    owners = np.repeat(np.arange(count, dtype=np.int64), by_image[1:] - by_image[:-1])
    limits = np.repeat(shapes[:, (2, 1, 2, 1)], shapes[:, 0], axis=0)[owners]
    windows = _whole_pixels(boxes[:, -4:], limits)
    w, h = (windows[:, 2:] - windows[:, :2]).T
    widths = np.minimum(-(-height * w // np.maximum(h, 1)), max_width) * (h > 0)
    columns = np.zeros(len(boxes) + 1, np.int64)
    np.cumsum(widths, out=columns[1:])
    columns.flags.writeable = False
    out = Output((int(columns[-1]), 3, height), lod=(*Boxes.lod[:-1], by_image, columns))
    cuts = (owners, windows, columns, len(boxes), height)
    # Refuses the hopeless at once: a filter reads each pixel of each box at least twice.
    filtered = 0 if sampling == "bilinear" else 2 * int(w @ h)
    return Plan(
        {"Out": out},
        "crop_boxes",
        ([image.data for image in Image], shapes, *style, *cuts, WORK_LIMIT),
        steps=STEPS_PER_RESIZE * len(boxes) + filtered,
        scratch=SCRATCH_PER_IMAGE * count,
    )


def _offsets_by_image(boxes: Tensor, images: int) -> Array:
    if boxes.lod:
        if len(boxes.lod[-1]) == images + 1:
            return boxes.lod[-1]
        found = f"{len(boxes.lod[-1]) - 1} sequences"
    elif images == 1 or images == len(boxes.data) == 0:
        return np.array([0, len(boxes.data)][: images + 1], np.int64)
    else:
        found = "no LoD"
    raise InvalidArgumentError(f"Boxes has {found}, but needs one sequence per image ({images})")


def _whole_pixels(corners: Array, limits: Array) -> Array:
    """Each box widened and clipped, or all 0 if it has no area."""
    low, high = corners[:, :2], corners[:, 2:]
    has_area = (low < high).all(axis=1, keepdims=True)
    edges = np.where(has_area, corners, 0)
    np.floor(edges[:, :2], out=edges[:, :2])
    np.ceil(edges[:, 2:], out=edges[:, 2:])
    return np.ascontiguousarray(np.minimum(np.maximum(edges, 0), limits), np.int64)
