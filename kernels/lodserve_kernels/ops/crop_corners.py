from dataclasses import replace

import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._pixels import (
    IMAGE,
    MAX_SIDE,
    PAD_VALUE,
    SCRATCH_PER_IMAGE,
    STYLE_ATTRS,
    check_size,
    image_shapes,
    offsets_by_image,
    style_args,
)
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import ANY_DEPTH, Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor

_MAX_IMAGE_BYTES = 2**31 - 1
# Each row or column is sampled in whole vectors, from places that are seldom in the cache.
_STEPS_PER_PIXEL, _LEAST_PIXELS = 8, 16


@operator(
    inputs=[
        replace(IMAGE, doc="Images, as `prepare_image` takes them without a `pixel_format`."),
        Slot(
            "Corners",
            "`[K, 4, 2]`: x and y of each cut-out's top left, top right, bottom right and bottom "
            "left, in pixels.",
            rank=(3, 3),
            steers=True,
            usual_levels=1,
        ),
    ],
    outputs=[
        Slot(
            "Out",
            "`[total width, 3, height]`, as `crop_boxes` gives. With `size`, "
            "`[K, 3, height, width]`.",
            rank=(3, 4),
            lod_levels=(1, ANY_DEPTH[1] + 1),
            usual_levels=2,
        ),
    ],
    attrs=[
        Attr("height", int, "The height of every cut-out.", 48, minimum=1, maximum=MAX_SIDE),
        Attr("max_width", int, "Wider ones are squeezed.", 2048, minimum=1, maximum=MAX_SIDE),
        Attr(
            "size",
            int,
            "`[height, width]` of every cut-out, in place of `height` and `max_width`.",
            is_list=True,
            optional=True,
            minimum=1,
            maximum=MAX_SIDE,
        ),
        Attr(
            "fit",
            str,
            "`stretch` fills `size`. `center_crop` keeps the proportions: it takes the middle "
            "of a wider cut-out, and pads a narrower one on the right.",
            "stretch",
            choices=("stretch", "center_crop"),
        ),
        PAD_VALUE,
        *(attr for attr in STYLE_ATTRS if attr.name != "sampling"),
    ],
    lod="The last level of `Corners` has one sequence for each image; a single image needs no LoD. "
    "`Out` keeps the levels. Without `size` it adds one, from cut-outs to columns.",
    example=Example(
        {
            "Image": np.array([[0, 51, 255]], np.uint8),
            "Corners": [[[3.0, 1.0], [1.0, 1.0], [1.0, 0.0], [3.0, 0.0]]],
        },
        {"height": 1},
    ),
)
def crop_corners(
    *,
    Image: list[Tensor],
    Corners: Tensor,
    height: int,
    max_width: int,
    size: list[int] | None,
    fit: str,
    pad_value: float,
    swap_rb: bool,
    scale: float,
    mean: list[float],
    std: list[float],
) -> Plan:
    """Cuts tilted or slanted quadrilaterals out of images, and makes them upright rectangles.

    Each is projected in perspective, sampled bilinearly and normalised. The image's edge is
    repeated beyond it. With `w` and `h` the longer of each two opposite sides, a cut-out's own
    width is `ceil(height * w / h)`. It gives an empty sequence, or only padding, if `w` or `h` is 0
    or a corner is not finite. If the corners are not convex, the first and its two neighbours span
    a parallelogram.
    """
    if size is not None:
        check_size(size)
    elif fit != "stretch":
        raise InvalidArgumentError(f"fit = {fit!r}, but it needs a size")
    height, width = size or (height, 0)
    count, shapes = image_shapes(Image)
    _, *style = style_args("bilinear", swap_rb, scale, mean, std)
    corners, boxes = Corners.data, len(Corners.data)
    if corners.shape[1:] != (4, 2):
        raise InvalidArgumentError(
            f"Corners has shape {list(corners.shape)}, but must be [K, 4, 2]"
        )
    if any(n and h * w * c > _MAX_IMAGE_BYTES for n, h, w, c in shapes.tolist()):
        raise TooLargeError(f"an image has more than the limit of {_MAX_IMAGE_BYTES} bytes")
    by_image = offsets_by_image("Corners", Corners, count)
    owners = np.repeat(np.arange(count, dtype=np.int64), by_image[1:] - by_image[:-1])
    widths = _own_widths(corners, height, MAX_SIDE if width else max_width)
    columns = offsets_of(width * (widths > 0) if width and fit == "stretch" else widths)
    lod, total = (*Corners.lod[:-1], by_image), int(columns[-1])
    if width:
        out = Output((boxes, 3, height, width), lod=lod)
        pixels = boxes * height * max(width, _LEAST_PIXELS)
    else:
        out = Output((total, 3, height), lod=(*lod, columns))
        pixels = total * max(height, _LEAST_PIXELS)
    cuts = (corners, owners, columns, boxes, height, width, pad_value)
    return Plan(
        {"Out": out},
        "crop_corners",
        ([image.data for image in Image], shapes, *style, *cuts),
        steps=_STEPS_PER_PIXEL * pixels,
        scratch=SCRATCH_PER_IMAGE * count,
    )


def _own_widths(corners: Array, height: int, most: int) -> Array:
    is_finite = np.isfinite(corners).all(axis=(1, 2), keepdims=True)
    points = np.where(is_finite, corners, 0).astype(np.float64)
    sides = np.hypot(*(points - points[:, (1, 2, 3, 0)]).T)
    w, h = np.maximum(sides[:2], sides[2:])
    widths = np.divide(height * w, h, out=np.zeros_like(w), where=h > 0)
    whole: Array = np.ceil(np.minimum(widths, most)).astype(np.int64)
    return whole
