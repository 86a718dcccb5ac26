import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._pixels import (
    FIT,
    FITS,
    IMAGE,
    LAYOUT,
    MAX_SIDE,
    PAD_VALUE,
    SCRATCH_PER_IMAGE,
    STEPS_PER_RESIZE,
    STYLE_ATTRS,
    check_size,
    coding,
    image_shapes,
    offsets_by_image,
    style_args,
)
from lodserve_kernels.pixel_formats import FORMAT_ATTRS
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
            "last to get a model's `[3, height, width]`. With `size`, `[K, 3, height, width]` or "
            "`[K, height, width, 3]`.",
            rank=(3, 4),
            lod_levels=(1, ANY_DEPTH[1] + 1),
            usual_levels=2,
        )
    ],
    attrs=[
        Attr("height", int, "The height of every cut-out.", 48, minimum=1, maximum=MAX_SIDE),
        Attr("max_width", int, "Wider ones are squeezed.", 2048, minimum=1, maximum=MAX_SIDE),
        *STYLE_ATTRS,
        Attr(
            "margin",
            float,
            "Each side of a box first moves out by this share of the box's width or height.",
            0.0,
            minimum=0,
            maximum=100,
        ),
        Attr(
            "size",
            int,
            "`[height, width]` of every cut-out, in place of `height` and `max_width`.",
            is_list=True,
            optional=True,
            minimum=1,
            maximum=MAX_SIDE,
        ),
        FIT,
        PAD_VALUE,
        LAYOUT,
        *FORMAT_ATTRS,
    ],
    lod="The last level of `Boxes` has one sequence for each image; a single image needs no LoD. "
    "`Out` keeps the outer levels, and ends in two: images to boxes, and boxes to columns. "
    "With `size`, it has the LoD of `Boxes`.",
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
    margin: float,
    size: list[int] | None,
    fit: str,
    pad_value: float,
    layout: str,
    pixel_format: str | None,
    color_space: str,
) -> Plan:
    """Cuts boxes out of images and resizes them, ready for a recogniser or a classifier.

    A box is widened to whole pixels and clipped to its image. That cut-out of `h` by `w` pixels is
    resized on its own, to `height` by `ceil(height * w / h)`, and normalised. A box gives an empty
    sequence if it has no area, lies outside its image or holds a NaN.

    With `size`, each cut-out is fitted as `prepare_image` fits an image, and a box that would give
    an empty sequence is all `pad_value`.
    """
    if size is not None:
        check_size(size)
    elif (fit, layout) != (FIT.default, LAYOUT.default):
        raise InvalidArgumentError(f"fit = {fit!r} and layout = {layout!r}, but they need a size")
    count, shapes = image_shapes(Image, pixel_format)
    style = style_args(sampling, swap_rb, scale, mean, std)
    boxes = Boxes.data
    if boxes.shape[1] not in (4, 6):
        raise InvalidArgumentError(
            f"Boxes has shape {list(boxes.shape)}, but must be [K, 4] or [K, 6]"
        )
    by_image = offsets_by_image("Boxes", Boxes, count)
    owners = np.repeat(np.arange(count, dtype=np.int64), by_image[1:] - by_image[:-1])
    limits = np.repeat(shapes[:, (2, 1, 2, 1)], shapes[:, 0], axis=0)[owners]
    windows = _whole_pixels(_with_margin(boxes[:, -4:], margin), limits)
    w, h = (windows[:, 2:] - windows[:, :2]).T
    images = ([image.data for image in Image], shapes, coding(pixel_format, color_space))
    cuts = (*images, *style, owners, windows)
    # Refuses the hopeless at once: a filter reads each pixel of each box at least twice.
    filtered = 0 if sampling == "bilinear" or fit == "center_crop" else 2 * int(w @ h)
    steps, scratch = STEPS_PER_RESIZE * len(boxes) + filtered, SCRATCH_PER_IMAGE * count
    if size is not None:
        channels_last = layout == "NHWC"
        shape = (len(boxes), *size, 3) if channels_last else (len(boxes), 3, *size)
        out = Output(shape, lod=(*Boxes.lod[:-1], by_image))
        args = (*cuts, len(boxes), *size, FITS.index(fit), pad_value, channels_last, WORK_LIMIT)
        return Plan({"Out": out}, "crop_boxes_to_size", args, steps=steps, scratch=scratch)
    widths = np.minimum(-(-height * w // np.maximum(h, 1)), max_width) * (h > 0)
    columns = np.zeros(len(boxes) + 1, np.int64)
    np.cumsum(widths, out=columns[1:])
    columns.flags.writeable = False
    out = Output((int(columns[-1]), 3, height), lod=(*Boxes.lod[:-1], by_image, columns))
    args = (*cuts, columns, len(boxes), height, WORK_LIMIT)
    return Plan({"Out": out}, "crop_boxes", args, steps=steps, scratch=scratch)


def _with_margin(corners: Array, margin: float) -> Array:
    if not margin:
        return corners
    # Infinite edges would give NaN.
    edges = corners.astype(np.float64).clip(-1e30, 1e30)
    reach = margin * (edges[:, 2:] - edges[:, :2])
    return np.hstack([edges[:, :2] - reach, edges[:, 2:] + reach])


def _whole_pixels(corners: Array, limits: Array) -> Array:
    """Each box widened and clipped, or all 0 if it has no area."""
    low, high = corners[:, :2], corners[:, 2:]
    has_area = (low < high).all(axis=1, keepdims=True)
    edges = np.where(has_area, corners, 0)
    np.floor(edges[:, :2], out=edges[:, :2])
    np.ceil(edges[:, 2:], out=edges[:, 2:])
    return np.ascontiguousarray(np.minimum(np.maximum(edges, 0), limits), np.int64)
