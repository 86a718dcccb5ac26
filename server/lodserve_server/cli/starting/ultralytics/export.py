"""An export as its metadata and one run of its model show it."""

from dataclasses import dataclass

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.starting.images import as_image
from lodserve_server.cli.starting.ultralytics.metadata import Metadata
from lodserve_server.runtimes.model import Model, Uninterrupted


@dataclass(frozen=True)
class Export:
    metadata: Metadata
    size: tuple[int, int]  # The height and width of the model's input.
    samples: dict[str, Array]  # Each output for a grey image. Its shape has no open size.
    classes: int
    labels: str  # The file's name in the pipeline's folder.
    is_normalised: bool  # Whether coordinates are shares of `size`, as a .tflite gives them.

    def output(self, rank: int) -> str:
        """The name of the only output of this rank."""
        names = [name for name, sample in self.samples.items() if sample.ndim == rank]
        if len(names) != 1:
            shapes = " and ".join(str(list(sample.shape)) for sample in self.samples.values())
            raise InvalidArgumentError(f"the model gives {shapes}, not one output of rank {rank}")
        return names[0]


def fixed_shapes(model: Model, metadata: Metadata) -> dict[str, tuple[int, ...]]:
    """An ncnn export leaves its input's size open, but its grid fits only `imgsz`."""
    return {
        port.name: (*port.shape[:2], *metadata.size)
        for port in model.inputs
        if metadata.size and port.shape[2:] == (-1, -1)
    }


def sample(model: Model, metadata: Metadata) -> tuple[tuple[int, int], dict[str, Array]]:
    """Runs the model once, and returns its input's size and its outputs."""
    image = as_image(model.inputs[0], model.inputs) if len(model.inputs) == 1 else None
    if image is None:
        shapes = " and ".join(str(list(port.shape)) for port in model.inputs)
        raise InvalidArgumentError(f"the model takes {shapes}, not one image of 1 or 3 channels")
    stated = metadata.size or (-1, -1)
    height, width = (side if side > 0 else n for side, n in zip(image.sides, stated, strict=True))
    if -1 in (height, width):
        raise InvalidArgumentError("it has no imgsz, and the model leaves its size open")
    port, channels = image.port, image.channels
    shape = (channels, height, width) if image.layout == "NCHW" else (height, width, channels)
    grey = np.full((max(port.shape[0], 1), *shape), 114 if port.dtype == "uint8" else 0.45)
    results = model.run({port.name: grey.astype(port.dtype)}, Uninterrupted())
    names = [port.name for port in model.outputs]
    return (height, width), dict(zip(names, results, strict=True))
