"""What the operators that resample uint8 images share."""

import numpy as np

from lodserve_kernels.pixel_formats import COLOR_SPACES, PIXEL_FORMATS, frame_shape, misfit
from lodserve_kernels.signature import Attr, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

# Beyond any JPEG. It bounds the filter tables, and keeps products of sides exact.
MAX_SIDE = 1 << 16
SAMPLINGS = ("bilinear", "antialias", "bicubic")
FITS = ("stretch", "letterbox", "letterbox_top_left", "center_crop", "pad")
DEFAULT_SCALE = 1 / 255
SCRATCH_PER_IMAGE = 160
STEPS_PER_RESIZE = 2048  # As in resampler.h.
_FLOAT32_MAX = float(np.finfo(np.float32).max)

IMAGE = Slot(
    "Image",
    f"Images `[H, W, 3]` of any sizes up to {MAX_SIDE} a side. Grey `[H, W]` or `[H, W, 1]` is "
    "repeated to three channels, and a fourth channel is dropped. `[N, H, W, C]` is N images. "
    "`pixel_format` names other forms.",
    ("uint8",),
    rank=(2, 4),
    is_list=True,
)
STYLE_ATTRS = (
    Attr(
        "sampling",
        str,
        "`bilinear` is OpenCV's `INTER_LINEAR`, `antialias` is Pillow's `BILINEAR`, and `bicubic` "
        "is Pillow's `BICUBIC`, clamped to 0..255 after resizing across and again after resizing "
        "down. Unlike them, none rounds to whole values.",
        "bilinear",
        choices=SAMPLINGS,
    ),
    Attr("swap_rb", bool, "Swaps the first and third channels: RGB to BGR, or back.", False),
    Attr("scale", float, "Each value is `(pixel * scale - mean) / std`.", DEFAULT_SCALE),
    Attr("mean", float, "One value, or one for each output channel.", [0.0], is_list=True),
    Attr("std", float, "One value, or one for each output channel.", [1.0], is_list=True),
)
FIT = Attr("fit", str, "How an image of another shape is fitted.", "stretch", choices=FITS)
PAD_VALUE = Attr(
    "pad_value", float, "The padding, as a pixel value.", 114.0, minimum=0, maximum=255
)
LAYOUT = Attr("layout", str, "The order of the axes of `Out`.", "NCHW", choices=("NCHW", "NHWC"))


def image_shapes(tensors: list[Tensor], pixel_format: str | None = None) -> tuple[int, Array]:
    """The number of images, and (count, height, width, channels) for each tensor."""
    shapes = []
    for index, tensor in enumerate(tensors):
        given = tensor.data.shape
        shape = frame_shape(given, pixel_format)
        if shape is None:
            if pixel_format:
                raise misfit(f"Image[{index}]", given, pixel_format)
            rule = "1, 3 or 4 channels, in its last dimension"
        elif shape.frames and not (0 < shape.height <= MAX_SIDE and 0 < shape.width <= MAX_SIDE):
            rule = f"a height and a width from 1 to {MAX_SIDE}"
        else:
            shapes.append(shape if shape.frames else (0, 0, 0, 0))
            continue
        raise InvalidArgumentError(f"Image[{index}] has shape {list(given)}, but must have {rule}")
    return sum(shape[0] for shape in shapes), np.array(shapes or np.empty((0, 4)), np.int64)


def coding(pixel_format: str | None, color_space: str) -> tuple[int, int]:
    """The argument that list_images in pixels.h takes."""
    return list(PIXEL_FORMATS).index(pixel_format or "rgb"), COLOR_SPACES.index(color_space)


def check_size(size: list[int]) -> None:
    if len(size) != 2:
        raise InvalidArgumentError(f"size has {len(size)} entries, but must be [height, width]")


def style_args(
    sampling: str,
    swap_rb: bool,
    scale: float,
    mean: list[float],
    std: list[float],
    channels: int = 3,
) -> tuple[int, bool, Array]:
    """The kernel's arguments. The array has each channel's gain, then each channel's bias."""
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channels):
            allowed = "1 or 3" if channels == 3 else "1, as channels = 1"
            raise InvalidArgumentError(f"{name} has {len(values)} entries, but must have {allowed}")
    if 0 in std:
        raise InvalidArgumentError(f"std[{std.index(0)}] = 0, but must not be 0")
    gains = [scale / std[c % len(std)] for c in range(3)]
    biases = [-mean[c % len(mean)] / std[c % len(std)] for c in range(3)]
    if not all(255 * abs(g) + abs(b) < _FLOAT32_MAX for g, b in zip(gains, biases, strict=True)):
        raise InvalidArgumentError(
            f"scale = {scale}, mean = {mean} and std = {std}, but must give finite float32 values"
        )
    return SAMPLINGS.index(sampling), swap_rb, np.array(gains + biases, np.float32)


def offsets_by_image(name: str, boxes: Tensor, images: int) -> Array:
    if boxes.lod:
        if len(boxes.lod[-1]) == images + 1:
            return boxes.lod[-1]
        found = f"{len(boxes.lod[-1]) - 1} sequences"
    elif images == 1 or images == len(boxes.data) == 0:
        return np.array([0, len(boxes.data)][: images + 1], np.int64)
    else:
        found = "no LoD"
    raise InvalidArgumentError(f"{name} has {found}, but needs one sequence per image ({images})")
