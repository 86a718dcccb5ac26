"""Frames in a camera's pixel format, and their conversion to RGB."""

from typing import NamedTuple

import numpy as np

from lodserve_kernels.pixel_formats import COLOR_SPACES, frame_shape, misfit, shape_for
from lodserve_kernels.registry import find_operator
from lodserve_proto.attributes import Attribute
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


class FrameFormat(NamedTuple):
    """The values of the attributes in FORMAT_ATTRS. With no `pixel_format`, the shape decides."""

    pixel_format: str | None = None
    color_space: str = COLOR_SPACES[0]

    @property
    def attrs(self) -> dict[str, Attribute]:
        return self._asdict() if self.pixel_format else {}

    def example(self) -> Tensor:
        """A small frame of noise."""
        shape = shape_for(96, 128, self.pixel_format or "rgb")
        return Tensor(np.random.default_rng(0).integers(0, 256, shape, np.uint8))

    def size_of(self, frame: Array, name: str) -> tuple[int, int]:
        """Checks one frame, and returns its picture's height and width."""
        shape = frame_shape(frame.shape, self.pixel_format)
        if shape and frame.size:
            return shape.height, shape.width
        if self.pixel_format and not shape:
            raise misfit(name, frame.shape, self.pixel_format)
        hint = "; for YUV, set pixel_format" if frame.shape[2:] == (2,) else ""
        raise InvalidArgumentError(
            f"{name} has shape {list(frame.shape)}, but a frame must be [H, W] or [H, W, C], with "
            f"1, 3 or 4 channels and at least one pixel{hint}"
        )

    def is_rgb(self, frame: Array) -> bool:
        return self.pixel_format in (None, "rgb") and frame.shape[2:] == (3,)

    def as_rgb(self, frame: Array, name: str) -> Array:
        """Returns `[H, W, 3]` pixels, which are the very ones that the operators would sample."""
        size = self.size_of(frame, name)
        if self.pixel_format in (None, "rgb", "rgba", "gray"):
            frame = np.atleast_3d(frame)
            return frame.repeat(3, axis=2) if frame.shape[2] == 1 else frame[..., :3]
        attrs: dict[str, Attribute] = {"size": list(size), "dtype": "uint8", "layout": "NHWC"}
        plan = find_operator("prepare_image").plan({"Image": Tensor(frame)}, attrs | self.attrs)
        rgb: Array = plan.run_here()["Out"].data[0]
        return rgb
