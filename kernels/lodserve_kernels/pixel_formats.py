"""The formats in which cameras give frames, and the shape that OpenCV holds each in."""

from collections.abc import Sequence
from typing import NamedTuple

from lodserve_kernels.signature import Attr
from lodserve_proto.errors import InvalidArgumentError

# Each format's last dimension. The order is that of Format in pixels.h.
PIXEL_FORMATS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1}
PIXEL_FORMATS |= {"nv12": 1, "nv21": 1, "i420": 1, "yuyv": 2, "uyvy": 2}
_PLANAR = ("nv12", "nv21", "i420")
COLOR_SPACES = ("bt601", "bt709", "bt601_full", "bt709_full")

FORMAT_ATTRS = (
    Attr(
        "pixel_format",
        str,
        "How frames hold their pixels, in OpenCV's shapes: `[H * 3 / 2, W]` for `nv12`, `nv21` and "
        "`i420`, and `[H, W, 2]` for `yuyv` and `uyvy`. If it is not set, the shape tells grey, "
        "RGB and RGBA apart.",
        optional=True,
        choices=tuple(PIXEL_FORMATS),
    ),
    Attr(
        "color_space",
        str,
        "The matrix of YUV frames. Their range is limited (Y from 16 to 235), unless `_full`.",
        COLOR_SPACES[0],
        choices=COLOR_SPACES,
    ),
)


class FrameShape(NamedTuple):
    """The pictures in one tensor. `channels` is the bytes of a pixel in its first plane."""

    frames: int
    height: int
    width: int
    channels: int


def is_batch(shape: Sequence[int], pixel_format: str | None) -> bool:
    """Whether the first axis runs over frames. A last one of up to 4 is taken for channels."""
    is_flat = pixel_format in ("gray", *_PLANAR)
    return len(shape) == 4 or (is_flat and len(shape) == 3 and shape[2] > 4)


def frame_shape(shape: Sequence[int], pixel_format: str | None) -> FrameShape | None:
    """Reads the shape of a frame or of a batch, or returns None if it does not fit the format."""
    frames, *frame = shape if is_batch(shape, pixel_format) else (1, *shape)
    if len(frame) not in (2, 3):
        return None
    height, width, channels = (*frame, 1)[:3]
    if channels not in ((PIXEL_FORMATS.get(pixel_format),) if pixel_format else (1, 3, 4)):
        return None
    if pixel_format in _PLANAR:
        fits = height % 3 == width % 2 == 0
        return FrameShape(frames, height // 3 * 2, width, channels) if fits else None
    return None if channels == 2 and width % 2 else FrameShape(frames, height, width, channels)


def shape_for(height: int, width: int, pixel_format: str) -> tuple[int, int, int]:
    rows = height // 2 * 3 if pixel_format in _PLANAR else height
    return rows, width, PIXEL_FORMATS[pixel_format]


def misfit(name: str, shape: Sequence[int], pixel_format: str) -> InvalidArgumentError:
    if pixel_format in _PLANAR:
        rule = "[H * 3 / 2, W], with H and W even"
    else:
        channels = PIXEL_FORMATS[pixel_format]
        rule = {1: "[H, W]", 2: "[H, W, 2], with W even"}.get(channels, f"[H, W, {channels}]")
    return InvalidArgumentError(
        f"{name} has shape {list(shape)}, but with pixel_format = {pixel_format!r} "
        f"a frame must be {rule}"
    )
