"""The step that turns an image input into a list of `[H, W, 3]` RGB images."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from lodserve_kernels._native import stop_if_cancelled
from lodserve_kernels.signature import Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.pipelines.image_formats import Colour, images_in, is_file
from lodserve_server.pipelines.memory import Reservation
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.step import Run, Step
from lodserve_server.pipelines.steps.operator import OperatorStep
from lodserve_server.runtimes.extras import import_extra

if TYPE_CHECKING:
    from lodserve_server.pipelines.image_decoding import EncodedImage

# The pixel limit alone would admit millions of tiny images, and each costs time and memory.
MAX_IMAGES = 4096


class ImageStep:
    """Decodes one image input. The loader adds this step itself, ahead of the declared ones."""

    def __init__(self, name: str, scope: Scope, background: Colour | None) -> None:
        import_extra("PIL.Image", "models")
        from lodserve_server.pipelines.image_decoding import EncodedImage

        self.reads = {"Image": name}
        self.outputs = [
            Slot("Out", "", ("uint8",), is_list=True),
            Slot("SourceSize", "`[N, 2]`: each image's height and width.", ("int32",), (2, 2)),
        ]
        self._name = name
        self._background = background
        self._open = EncodedImage
        self._max_pixels = scope.resources.max_image_pixels
        # This is the smallest size to decode at. It is set only if prepare_image steps alone read
        # the images; they also take 1 or 4 channels, so no conversion to RGB is needed then.
        self._at_least: tuple[int, int] | None = None

    def reduce_for(self, steps: Iterable[Step]) -> None:
        """Lets JPEGs decode at a reduced size, if every step that reads them would shrink them."""
        key = f"{self._name}.Out"
        readers = [step for step in steps if any(key in _keys(r) for r in step.reads.values())]
        resizers = [s for s in readers if isinstance(s, OperatorStep) and _resizes(s, key)]
        if not readers or resizers != readers:
            return
        sizes = [
            np.maximum(step.attrs.fixed["size"], step.attrs.fixed.get("short_side", 0))
            for step in resizers
        ]
        self._at_least = max(int(s[0]) for s in sizes), max(int(s[1]) for s in sizes)
        for step in resizers:
            step.reads["SourceSize"] = f"{self._name}.SourceSize"

    def run(self, inputs: Tensors, run: Run) -> Tensors:
        assert isinstance(inputs["Image"], list)
        images, sizes = [], []
        for index, source in enumerate(self._checked(inputs["Image"], run.memory)):
            stop_if_cancelled()
            if isinstance(source, np.ndarray):
                pixels, size = source, source.shape[:2]
                if not self._at_least and source.shape[2:] != (3,):
                    what = f"converting {self._name}[{index}], a {size[1]}x{size[0]} frame"
                    run.memory.take(3 * size[0] * size[1], what)
                    pixels = _as_rgb(source)
            else:
                pixels, size = source.decode(
                    self._at_least, rgbx=bool(self._at_least), background=self._background
                )
            images.append(Tensor(pixels))
            sizes.append(size)
        return {"Out": images, "SourceSize": Tensor(np.array(sizes, np.int32).reshape(-1, 2))}

    def _checked(self, tensors: list[Tensor], memory: Reservation) -> "list[Array | EncodedImage]":
        """Checks every frame and every image's header, before anything is decoded."""
        items = list(islice(images_in(tensors), MAX_IMAGES + 1))
        if len(items) > MAX_IMAGES:
            raise TooLargeError(f"{self._name} has more than the limit of {MAX_IMAGES} images")
        sources: list[Array | EncodedImage] = []
        total = 0
        for index, item in enumerate(items):
            name = f"{self._name}[{index}]"
            stop_if_cancelled()
            if isinstance(item, np.ndarray) and not is_file(item):
                sources.append(_checked_frame(item, name))
                continue
            sources.append(image := self._open(item, name, memory))
            total += image.stored_width * image.stored_height
            if total > self._max_pixels:
                raise TooLargeError(
                    f"{name} is {image.stored_width}x{image.stored_height}, which brings the call "
                    f"to {total:,} pixels, past the limit of {self._max_pixels:,} "
                    "(--max-image-pixels)"
                )
        return sources


def _keys(read: str | list[str]) -> list[str]:
    return read if isinstance(read, list) else [read]


def _resizes(step: OperatorStep, key: str) -> bool:
    """Whether the step is a prepare_image of only these images, to a fixed size."""
    return (
        step.operator.signature.name == "prepare_image"
        and list(map(_keys, step.reads.values())) == [[key]]
        and not {"size", "short_side"} & step.attrs.variable.keys()
        and np.shape(step.attrs.fixed["size"]) == (2,)
    )


def _checked_frame(frame: Array, name: str) -> Array:
    if frame.ndim < 2 or frame.shape[2:] not in ((), (1,), (3,), (4,)) or not frame.size:
        raise InvalidArgumentError(
            f"{name} has shape {list(frame.shape)}, but a frame must be [H, W] or [H, W, C], with "
            "1, 3 or 4 channels and at least one pixel"
        )
    return frame


def _as_rgb(frame: Array) -> Array:
    frame = np.atleast_3d(frame)
    return frame.repeat(3, axis=2) if frame.shape[2] == 1 else frame[..., :3]
