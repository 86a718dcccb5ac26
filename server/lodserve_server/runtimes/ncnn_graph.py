"""Reads an ncnn .param file, for what the library does not tell: its layers' parameters."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lodserve_server.runtimes.model import unusable

Shape = tuple[int, ...]  # In NumPy's order, and without a batch axis.

_MAGIC = "7767517"
_ARRAY_KEYS = -23300  # An array may have this minus its key, and then starts with its length.
_SHAPE_HINTS = 30
# The values are the keys of the kernel's sizes. Dilation, stride and padding follow each.
KERNEL_KEYS = {
    f"{kind}{depthwise}{suffix}": keys
    for kind in ("Convolution", "Deconvolution")
    for depthwise in ("", "DepthWise")
    for suffix, keys in (("1D", (1,)), ("", (11, 1)), ("3D", (21, 11, 1)))
}
# The channels of a model's input still show behind these layers.
_KEEP_CHANNELS = ("Split", "Noop", "BinaryOp", "Scale", "BatchNorm", "Padding", "Interp", "Pooling")
# A layer's input, output and workspace are alive at once, beside the blobs that later layers need.
_LARGEST_BLOBS_IN_RUN = 8


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: dict[int, list[float]]  # A string's list is empty.

    def get(self, key: int, default: int = 0) -> int:
        return int(values[0]) if (values := self.params.get(key)) else default

    def per_axis(self, keys: Shape, default: int) -> Shape:
        """The last key is the width's, whose value is the default for the other axes."""
        return tuple(self.get(key, self.get(keys[-1], default)) for key in keys)

    def channels(self) -> int:
        """The input channels that a convolution's weights are for, or 0 if it has no weights."""
        groups = self.get(7, 1) if "DepthWise" in self.kind else 1
        per_channel = self.get(0) * math.prod(self.per_axis(KERNEL_KEYS[self.kind], 0))
        return self.get(6) * groups // per_channel if per_channel > 0 else 0


class Graph:
    def __init__(self, path: Path) -> None:
        try:
            self.text = path.read_text()
            self.layers = list(_layers(self.text))
        except OSError as error:
            raise unusable(path, error.strerror) from None
        except UnicodeDecodeError:
            raise unusable(path, "it is not an ncnn .param file in text form") from None
        except ValueError as error:
            raise unusable(path, str(error)) from None
        self.producers = {name: layer for layer in self.layers for name in layer.outputs}
        self.inputs = _in_order([each.outputs[0] for each in self.layers if each.kind == "Input"])
        read = {name for layer in self.layers for name in layer.inputs}
        self.outputs = _in_order([name for name in self.producers if name not in read])

    def layers_for(self, outputs: list[str]) -> list[Layer]:
        needed, layers = set(outputs), []
        for layer in reversed(self.layers):
            if needed.intersection(layer.outputs):
                needed.update(layer.inputs)
                layers.append(layer)
        return layers[::-1]

    def readers(self, blob: str, behind: tuple[str, ...] = ("Split",)) -> Iterator[Layer]:
        """The layers that get `blob` as their first input, directly or behind those kinds."""
        blobs = {blob}
        for layer in self.layers:
            if blobs.intersection(layer.inputs[:1]):
                if layer.kind in behind:
                    blobs.update(layer.outputs)
                else:
                    yield layer

    def input_shape(self, blob: str) -> Shape | None:
        """What the file states, or else what the first layers with weights need."""
        layer = self.producers[blob]
        rank, *hint = map(int, layer.params.get(_SHAPE_HINTS) or [0])
        stated = [layer.get(key) for key in (0, 1, 11, 2)]
        for sizes in (stated, hint * (rank > 0)):
            if any(size > 0 for size in sizes):
                width, height, *depth, channels = [size if size > 0 else -1 for size in sizes]
                depth = [size for size in depth if size > 0 and (sizes is stated or rank == 4)]
                used = rank if sizes is not stated else 4 if channels > 0 else 1 + (height > 0)
                return (channels, *depth, height, width)[-used:]
        for reader in self.readers(blob, _KEEP_CHANNELS):
            if reader.kind in KERNEL_KEYS and reader.channels():
                return (reader.channels(), *[-1] * len(KERNEL_KEYS[reader.kind]))
        for reader in self.readers(blob):
            if reader.kind == "InnerProduct" and reader.get(0):
                return (reader.get(2) // reader.get(0),)
            if reader.kind == "Gemm" and reader.get(5) and not reader.get(2):
                return (-1, reader.get(9) or -1)
            if reader.kind == "Embed":
                return (-1,)
        return None

    def bytes_of_run(self, shapes: dict[str, Shape]) -> int:
        """An estimate, from the largest blob that the convolutions and their strides make."""
        areas = {name: float(math.prod(shape[1:] or shape)) for name, shape in shapes.items()}
        largest = float(sum(map(math.prod, shapes.values())))
        for layer in self.layers:
            area = max((areas.get(name, 1.0) for name in layer.inputs), default=1.0)
            if keys := KERNEL_KEYS.get(layer.kind):
                step = max(math.prod(layer.per_axis(tuple(key + 2 for key in keys), 1)), 1)
                area *= step if layer.kind.startswith("De") else 1 / step
                largest = max(largest, area * layer.get(0))
            elif layer.kind == "Pooling":
                area = 1 if layer.get(4) else area / max(math.prod(layer.per_axis((12, 2), 1)), 1)
            elif layer.kind == "Interp":
                scale = math.prod((layer.params.get(key) or [1])[0] for key in (1, 2))
                area = layer.get(3) * layer.get(4) or area * scale
            elif layer.kind == "PixelShuffle":
                area *= layer.get(0, 1) ** 2
            areas = dict.fromkeys(layer.outputs, area) | areas
        return int(4 * _LARGEST_BLOBS_IN_RUN * largest)


def _in_order(names: list[str]) -> list[str]:
    """The converter pnnx numbers a model's ports. Other names stay in the order of the file."""
    if all(re.fullmatch(r"(in|out)\d+", name) for name in names):
        return sorted(names, key=lambda name: (len(name), name))
    return names


def _layers(text: str) -> Iterator[Layer]:
    lines = [words for line in text.splitlines() if (words := line.split())]
    if len(lines) < 2 or lines[0] != [_MAGIC]:
        raise ValueError("it is not an ncnn .param file in text form")
    made: set[str] = set()
    for words in lines[2:]:
        try:
            layer = _layer(words)
        except (ValueError, IndexError):
            raise ValueError(f"the line of {' '.join(words[:2])[:80]} is damaged") from None
        if missing := [name for name in layer.inputs if name not in made]:
            raise ValueError(f"the layer {layer.name} reads {missing[0]}, which nothing makes")
        if again := made.intersection(layer.outputs):
            raise ValueError(f"two layers make {min(again)}")
        made.update(layer.outputs)
        yield layer
    layers, *blobs = (int(word) if word.isdecimal() else -1 for word in lines[1])
    if layers != len(lines) - 2 or len(blobs) != 1 or blobs[0] < len(made):
        raise ValueError(
            f"it has {len(lines) - 2} layers and {len(made)} blobs, "
            f"but its header says {' '.join(lines[1])[:80]}"
        )


def _layer(words: list[str]) -> Layer:
    kind, name, reads, makes, *rest = words
    middle, end = int(reads), int(reads) + int(makes)
    if not 0 <= middle < end <= len(rest):
        raise ValueError
    params = {}
    for word in rest[end:]:
        key, value = word.split("=", 1)
        is_text = value[0].isalpha() or value[0] == '"'
        values = [] if is_text else [float(each) for each in value.split(",")]
        if not all(map(math.isfinite, values)):
            raise ValueError
        if int(key) <= _ARRAY_KEYS:
            params[_ARRAY_KEYS - int(key)] = values[1:]
        else:
            params[int(key)] = values
    return Layer(kind, name, rest[:middle], rest[middle:end], params)
