"""The step that turns an image input into a list of `[H, W, 3]` RGB images.

Frames stay as they came if every step that reads them is an operator that takes `pixel_format`.
"""

from collections.abc import Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from lodserve_kernels._native import stop_if_cancelled
from lodserve_kernels.signature import Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.pipelines.declarations import InputDeclaration
from lodserve_server.pipelines.frames import FrameFormat
from lodserve_server.pipelines.image_formats import images_in, is_file
from lodserve_server.pipelines.memory import Reservation
from lodserve_server.pipelines.parts import map_parts
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.step import Run, Step
from lodserve_server.pipelines.steps.operator import OperatorStep
from lodserve_server.pipelines.table import inside
from lodserve_server.runtimes.extras import import_extra

if TYPE_CHECKING:
    from lodserve_server.pipelines.image_decoding import EncodedImage

# The pixel limit alone would admit millions of tiny images, and each costs time and memory.
MAX_IMAGES = 4096


class ImageStep:
    """Decodes one image input. The loader adds this step itself, ahead of the declared ones."""

    def __init__(self, name: str, scope: Scope, declared: InputDeclaration) -> None:
        import_extra("PIL.Image", "models")
        from lodserve_server.pipelines.image_decoding import EncodedImage

        self.reads = {"Image": name}
        self.outputs = [
            Slot("Out", "", ("uint8",), is_list=True),
            Slot("SourceSize", "`[N, 2]`: each image's height and width.", ("int32",), (2, 2)),
        ]
        self._name = name
        self._declared = declared
        # A request sets the frames' format with these. A pipeline's own input or attribute of such
        # a name is among them only if a step passes it on as the format.
        self.format_attrs = [
            key for key in FrameFormat._fields if key not in scope.attrs and not scope.has(key)
        ]
        self._passes_frames = False
        self._open = EncodedImage
        self._max_pixels = scope.resources.max_image_pixels
        # This is the smallest size to decode at. It is set only if prepare_image steps alone read
        # the images; they also take 1 or 4 channels, so no conversion to RGB is needed then.
        self._at_least: tuple[int, int] | None = None

    def adapt_to(self, steps: Mapping[str, Step]) -> None:
        """Leaves out the work that the steps which read the images do not need."""
        key = f"{self._name}.Out"
        readers = {
            name: step
            for name, step in steps.items()
            if any(key in _keys(read) for read in step.reads.values())
        }
        converters = []
        for name, step in readers.items():
            with inside(f"step {name}"):
                converters.append(self._take_format_from(step, key))
        self._passes_frames = all(converters)
        if self._declared.may_reduce:
            self._reduce_for(list(readers.values()), key)

    def frame_format(self, arguments: Mapping[str, Any]) -> FrameFormat:
        given = {key: arguments[key] for key in self.format_attrs if arguments.get(key)}
        return self._declared.frame_format._replace(**given)

    def _take_format_from(self, step: Step, key: str) -> bool:
        """Returns whether the step takes these images in any pixel format.

        Only the input knows which images are frames, so it takes over the step's "$pixel_format".
        """
        if not isinstance(step, OperatorStep):
            return False
        if "pixel_format" not in step.operator.signature.attrs:
            return False
        reads_only_these = step.reads.get("Image") == key
        for name in FrameFormat._fields:
            if reads_only_these and step.attrs.variable.get(name) == name:
                self.format_attrs.append(step.attrs.variable.pop(name))
            elif name in step.attrs.fixed or name in step.attrs.variable:
                raise InvalidArgumentError(
                    f"{name} belongs to the image input, which may also hold files; set it there, "
                    f'as in {self._name} = {{ type = "image", {name} = "..." }}'
                )
        return reads_only_these

    def _reduce_for(self, readers: list[Step], key: str) -> None:
        """Lets JPEGs decode at a reduced size, if every step that reads them would shrink them."""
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
        form = self.frame_format(run.arguments)
        sources = self._checked(inputs["Image"], form, run.memory)
        # An operator takes one format, and files decode to RGB.
        is_mixed = form.pixel_format and not all(isinstance(s, np.ndarray) for s in sources)
        passes_frames = self._passes_frames and not is_mixed

        def pixels_of(index: int, part: Run) -> tuple[Array, tuple[int, int]]:
            source, name = sources[index], f"{self._name}[{index}]"
            if not isinstance(source, np.ndarray):
                return source.decode(
                    self._at_least,
                    rgbx=bool(self._at_least),
                    background=self._declared.background,
                    memory=part.memory,
                )
            height, width = size = form.size_of(source, name)
            if passes_frames or form.is_rgb(source):
                return source, size
            part.memory.take(3 * height * width, f"converting {name}, a {width}x{height} frame")
            return form.as_rgb(source, name), size

        costs = [
            0 if isinstance(s, np.ndarray) else s.stored_width * s.stored_height for s in sources
        ]
        decoded = map_parts(pixels_of, costs, run, spread=any(costs))
        images, sizes = [Tensor(pixels) for pixels, _ in decoded], [size for _, size in decoded]
        run.frame_attrs[f"{self._name}.Out"] = form.attrs if passes_frames else {}
        return {"Out": images, "SourceSize": Tensor(np.array(sizes, np.int32).reshape(-1, 2))}

    def _checked(
        self, tensors: list[Tensor], form: FrameFormat, memory: Reservation
    ) -> "list[Array | EncodedImage]":
        """Checks every frame and every image's header, before anything is decoded."""
        items = list(islice(images_in(tensors, form.pixel_format), MAX_IMAGES + 1))
        if len(items) > MAX_IMAGES:
            raise TooLargeError(f"{self._name} has more than the limit of {MAX_IMAGES} images")
        sources: list[Array | EncodedImage] = []
        total = 0
        for index, item in enumerate(items):
            name = f"{self._name}[{index}]"
            stop_if_cancelled()
            if not isinstance(item, bytes) and not is_file(item):
                form.size_of(item, name)
                sources.append(item)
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
