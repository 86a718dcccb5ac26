import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._pixels import (
    DEFAULT_SCALE,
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
    style_args,
)
from lodserve_kernels.pixel_formats import FORMAT_ATTRS
from lodserve_kernels.plan import WORK_LIMIT, Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

_KERNELS = {
    (3, "float32"): "prepare_image",
    (3, "uint8"): "prepare_image_uint8",
    (1, "float32"): "prepare_luma",
    (1, "uint8"): "prepare_luma_uint8",
}


@operator(
    inputs=[
        IMAGE,
        Slot(
            "SourceSize",
            "`[N, 2]`: each image's height and width before a reduced-size JPEG decode. "
            "`fit` and `Transform` then refer to these.",
            ("int32",),
            rank=(2, 2),
            optional=True,
        ),
    ],
    outputs=[
        Slot(
            "Out",
            "`[N, channels, height, width]`, or `[N, height, width, channels]`.",
            ("float32", "uint8"),
            rank=(4, 4),
        ),
        Slot(
            "Transform",
            "`[N, 6]`: `scale_x, scale_y, offset_x, offset_y, source_width, source_height`. "
            "A point of the source lies at `point * scale + offset` in `Out`.",
            rank=(2, 2),
        ),
    ],
    attrs=[
        Attr("size", int, "`[height, width]`.", is_list=True, minimum=1, maximum=MAX_SIDE),
        FIT,
        Attr(
            "short_side",
            int,
            "For `center_crop`: the shorter side after resizing. With 0, it just covers `size`. "
            "With `multiple_of`: a smaller image is enlarged to this shorter side.",
            0,
            minimum=0,
            maximum=MAX_SIDE,
        ),
        Attr(
            "multiple_of",
            int,
            "If not 0, the sides of `Out` follow the images, in multiples of this, up to `size`.",
            0,
            minimum=0,
            maximum=MAX_SIDE,
        ),
        *STYLE_ATTRS,
        PAD_VALUE,
        LAYOUT,
        Attr(
            "channels",
            int,
            "3, or 1 for luma: `0.299 R + 0.587 G + 0.114 B`, taken after `swap_rb`.",
            3,
            minimum=1,
            maximum=3,
        ),
        Attr(
            "dtype",
            str,
            "The type of `Out`. `uint8` is rounded and clamped to 0..255. If `scale`, `mean` and "
            "`std` all have their defaults, it holds the plain pixel values.",
            "float32",
            choices=("float32", "uint8"),
        ),
        *FORMAT_ATTRS,
    ],
    lod="LoD is dropped.",
    example=Example(
        {"Image": np.array([[0, 255]], np.uint8)}, {"size": [2, 2], "fit": "letterbox"}
    ),
)
def prepare_image(
    *,
    Image: list[Tensor],
    SourceSize: Tensor | None,
    size: list[int],
    fit: str,
    short_side: int,
    multiple_of: int,
    sampling: str,
    swap_rb: bool,
    scale: float,
    mean: list[float],
    std: list[float],
    pad_value: float,
    layout: str,
    channels: int,
    dtype: str,
    pixel_format: str | None,
    color_space: str,
) -> Plan:
    """Resizes and normalises images into one batch for a model, in a single pass.

    - `stretch` fills `size`, whatever the proportions.
    - `letterbox` keeps them, to the nearest pixel, and pads both sides. An odd pixel of padding
      goes to the right or the bottom.
    - `letterbox_top_left` rounds down, and pads only the right or the bottom, as YOLOX does.
    - `pad` does the same, but never enlarges an image.
    - `center_crop` resizes to `short_side`, with the long side rounded down, and keeps the middle.
      A start halfway between pixels goes to the even one. A side that falls short is padded.

    With `multiple_of`, each image is scaled up to `short_side` and down to fit in `size`, and its
    sides go to the nearest multiple that fits. `Out` has the greatest height and the greatest width
    among them, to which `fit` then applies.

    An image that is 1/2, 1/4 or 1/8 of its `SourceSize`, rounded up, is taken at exactly that
    scale, as JPEG decoders make it. Any other is taken to span its source.

    A frame in any `pixel_format` gives what its RGB picture would, and only the pixels that are
    sampled are converted. `swap_rb` thus always gives BGR.
    """
    check_size(size)
    if short_side and not multiple_of and fit != "center_crop":
        raise InvalidArgumentError(
            f"short_side = {short_side}, but needs fit = 'center_crop', not {fit!r}"
        )
    if channels == 2:
        raise InvalidArgumentError("channels = 2, but must be 1 or 3")
    if dtype == "uint8" and (scale, *mean, *std) == (DEFAULT_SCALE, 0, 1):
        scale = 1.0  # The default scale would round every pixel to 0 or 1.
    count, shapes = image_shapes(Image, pixel_format)
    sources = None if SourceSize is None else _checked_sources(SourceSize.data, count)
    if multiple_of:
        sides = shapes[shapes[:, 0] > 0, 1:3] if sources is None else sources
        size, short_side = _following(sides, size, short_side, multiple_of), 0
    channels_last = layout == "NHWC"
    out = Output((count, *size, channels) if channels_last else (count, channels, *size), dtype)
    style = style_args(sampling, swap_rb, scale, mean, std, channels)
    placing = (sources, *size, FITS.index(fit), short_side, pad_value, channels_last)
    images = ([image.data for image in Image], shapes, coding(pixel_format, color_space))
    return Plan(
        {"Out": out, "Transform": Output((count, 6))},
        _KERNELS[channels, dtype],
        (*images, *style, *placing, WORK_LIMIT),
        steps=STEPS_PER_RESIZE * count,
        scratch=SCRATCH_PER_IMAGE * count,
    )


def _following(sides: Array, most: list[int], short_side: int, multiple: int) -> list[int]:
    """The size for images of these heights and widths."""
    if min(most) < multiple:
        raise InvalidArgumentError(f"size = {most}, but must be at least multiple_of ({multiple})")
    up = np.maximum(short_side / sides.min(axis=1, keepdims=True), 1)
    scale = np.minimum(up, (most / sides).min(axis=1, keepdims=True))
    steps = np.rint(np.floor(sides * scale) / multiple).max(axis=0, initial=1)
    return [min(int(n), side // multiple) * multiple for n, side in zip(steps, most, strict=True)]


def _checked_sources(sizes: Array, count: int) -> Array:
    if sizes.shape != (count, 2):
        raise InvalidArgumentError(
            f"SourceSize has shape {list(sizes.shape)}, "
            f"but must be [{count}, 2]: a height and a width for each image"
        )
    wrong = (sizes < 1) | (sizes > MAX_SIDE)
    if wrong.any():
        row = wrong.argmax() // 2
        raise InvalidArgumentError(
            f"SourceSize[{row}] = {sizes[row].tolist()}, but each must be from 1 to {MAX_SIDE}"
        )
    return sizes
