"""The text of a first pipeline.toml for a model."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lodserve_server.cli.classifier import Classifier
from lodserve_server.pipelines.loading import FORMAT, is_input_name
from lodserve_server.runtimes.model import Model, ModelPort

# These sizes are tried in turn for a model's open dimensions. Many models fail unless such a
# dimension is large, or a multiple of their stride.
_FREE_SIZES = (1, 64, 256, 640)
_SMALLEST_GREY_SIDE = 8
_TOP_CLASSES = 5

_PREPARE = """\
# An ONNX file does not say how its images were prepared in training. Match that here.
[steps.{step}]
op = "prepare_image"
Image = "{name}"
size = {size}  # Height and width. {size_note}
layout = "{layout}"
fit = "stretch"  # Or "letterbox", as most detectors want, or "center_crop" for classifiers.
"""
_COLOUR = "swap_rb = false  # true for a model trained on BGR, as OpenCV reads it.\n"
_GREY = "channels = 1\n"
_BYTES = 'dtype = "uint8"  # The model takes the pixels as they are, from 0 to 255.\n'
_SCALE = """\
# Each value is (pixel * scale - mean) / std.
scale = 0.00392156862745098  # 1/255. Use 1.0 for a model that takes 0 to 255.
"""
_COLOUR_MEAN = """\
mean = [0.0, 0.0, 0.0]  # ImageNet's is [0.485, 0.456, 0.406].
std = [1.0, 1.0, 1.0]  # ImageNet's is [0.229, 0.224, 0.225].
"""
_GREY_MEAN = "mean = [0.0]\nstd = [1.0]\n"


@dataclass
class Starter:
    model: Model
    file: str
    raw: bool
    classifier: Classifier | None

    def texts(self) -> list[str]:
        """Returns the texts to try, the likeliest first."""
        texts = [self._text(size, listed) for size in _FREE_SIZES for listed in self._sequences()]
        # A model whose first axis is time may need many rows.
        texts += [self._text(size, [], rows=size) for size in _FREE_SIZES]
        return list(dict.fromkeys(texts))

    def _sequences(self) -> Iterator[list[str]]:
        yield []
        if any(len(port.shape) == 4 for port in self.model.inputs):
            yield [port.name for port in self.model.outputs if port.shape[1:2] == (-1,)]

    def _text(self, free_size: int, sequences: list[str], rows: int = 1) -> str:
        model = self.model
        # An input keeps its name, so a step cannot have that name, nor its part before a dot.
        taken = {port.name.partition(".")[0] for port in model.inputs if not self._image(port)}
        own = _fresh("model", taken)
        # The model step runs a larger batch row by row, if every port has such a row.
        any_batch = all(port.shape[:1] == (1,) for port in (*model.inputs, *model.outputs))
        inputs, steps, wiring = [], [], []
        for port in model.inputs:
            if image := self._image(port):
                name, source = _fresh("Image", taken), _fresh("prepare", taken)
                inputs.append(f'{name} = "image"')
                steps.append(_prepare_step(source, name, port, *image, free_size))
            else:
                source = port.name if is_input_name(port.name) else _fresh(port.name, taken)
                declaration = _declaration(port, free_size, rows, any_batch=any_batch)
                inputs.append(f"{_key(source)} = {declaration}")
            wiring.append(f"{_key(port.name)} = {_quoted(source)}")
        call = [f"model = {_quoted(self.file)}", f"inputs = {{ {', '.join(wiring)} }}"]
        if sequences:
            call.append(f"sequence_outputs = [{', '.join(map(_quoted, sequences))}]")
        steps.append(_section(f"steps.{own}", call))
        outputs = {
            port.name: f"{_quoted(f'{own}.{port.name}')}  # {port.dtype} {list(port.shape)}"
            for port in model.outputs
        }
        if self.classifier:
            del outputs[self.classifier.output]
            outputs = _classify(self.classifier, own, taken, steps) | outputs
        lines = [f"{_key(name)} = {value}" for name, value in outputs.items()]
        head = f'format = {FORMAT}\ndoc = "Runs a model."\n'
        return "\n".join([head, _section("inputs", inputs), *steps, _section("outputs", lines)])

    def _image(self, port: ModelPort) -> tuple[str, int] | None:
        """Returns the layout and the channels of an input that is shaped like images."""
        if self.raw or len(port.shape) != 4 or not port.dtype.startswith(("float", "uint8")):
            return None
        _, first, height, last = port.shape
        if 3 in (first, last):
            return "NCHW" if first == 3 else "NHWC", 3
        # Beside another input of rank 4, one with a single channel is more likely a mask.
        is_alone = sum(len(each.shape) == 4 for each in self.model.inputs) == 1
        sides = (height, last if first == 1 else first)
        if is_alone and 1 in (first, last) and not any(0 < n < _SMALLEST_GREY_SIDE for n in sides):
            return "NCHW" if first == 1 else "NHWC", 1
        return None


def _classify(model: Classifier, step: str, taken: set[str], steps: list[str]) -> dict[str, str]:
    """Adds the steps that name the best classes, and returns their outputs."""
    scores = _quoted(f"{step}.{model.output}")
    if not model.gives_probabilities:
        softmax = _fresh("softmax", taken)
        lines = ['op = "softmax"  # Leave this step out if the model ends in a sigmoid.']
        steps.append(_section(f"steps.{softmax}", [*lines, f"X = {scores}"]))
        scores = _quoted(softmax)
    best, names = _fresh("best", taken), _fresh("names", taken)
    top = ['op = "top_k"', f"X = {scores}", f"k = {min(model.classes, _TOP_CLASSES)}"]
    labels = [f"labels = {_quoted(model.labels)}", f'input = "{best}.Indices"']
    steps += [_section(f"steps.{best}", top), _section(f"steps.{names}", labels)]
    return {"Labels": f'"{names}"', "Scores": f'"{best}.Out"', "Classes": f'"{best}.Indices"'}


def _section(name: str, lines: Sequence[str]) -> str:
    return "\n".join([f"[{name}]", *lines, ""])


def _prepare_step(
    step: str, name: str, port: ModelPort, layout: str, channels: int, free_size: int
) -> str:
    sides = port.shape[2:] if layout == "NCHW" else port.shape[1:3]
    size = [side if side > 0 else max(free_size, 224) for side in sides]
    note = "A guess: the model leaves it open." if -1 in sides else "The model fixes it."
    text = _PREPARE.format(step=step, name=name, size=size, size_note=note, layout=layout)
    colour, mean = (_GREY, _GREY_MEAN) if channels == 1 else (_COLOUR, _COLOUR_MEAN)
    return text + colour + (_BYTES if port.dtype == "uint8" else _SCALE + mean)


def _declaration(port: ModelPort, free_size: int, rows: int, *, any_batch: bool) -> str:
    fields = [f'type = "{port.dtype}"']
    shape = [-1, *port.shape[1:]] if any_batch else list(port.shape)
    # A model that declares no shape looks like one that declares a scalar, so an empty shape is
    # left out.
    if shape or port.dtype == "string":
        fields.append(f"shape = {shape}")
    later = 1 if rows > 1 else free_size
    example = [size if size > 0 else later if axis else rows for axis, size in enumerate(shape)]
    if example != [abs(size) for size in shape]:
        fields.append(f"example_shape = {example}")
    return f"{{ {', '.join(fields)} }}"


def _fresh(wanted: str, taken: set[str]) -> str:
    """A name that is easy to type, and that no other has."""
    name = stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_") or "value"
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _quoted(name)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
