"""The text of a first pipeline.toml for a model."""

import json
import re
from collections.abc import Sequence

from lodserve_server.pipelines.loading import FORMAT
from lodserve_server.runtimes.model import ModelPort
from lodserve_server.runtimes.onnx_runtime import OnnxModel

_PREPARE = """\
# An ONNX file does not say how its images were prepared in training. Match that here.
[steps.{step}]
op = "prepare_image"
Image = "{name}"
size = {size}  # Height and width. {size_note}
layout = "{layout}"
fit = "stretch"  # Or "letterbox", as most detectors want, or "center_crop" for classifiers.
swap_rb = false  # true for a model trained on BGR, as OpenCV reads it.
# Each value is (pixel * scale - mean) / std.
scale = 0.00392156862745098  # 1/255. Use 1.0 for a model that takes 0 to 255.
mean = [0.0, 0.0, 0.0]  # ImageNet's is [0.485, 0.456, 0.406].
std = [1.0, 1.0, 1.0]  # ImageNet's is [0.229, 0.224, 0.225].
"""


def starter_toml(model: OnnxModel, file: str, *, raw: bool, free_size: int) -> str:
    """`free_size` is what the dry run uses for the dimensions that the model leaves open."""
    taken = {"model"}
    # The model step runs a larger batch row by row, if every port has such a row.
    any_batch = all(port.shape[:1] == (1,) for port in (*model.inputs, *model.outputs))
    inputs, steps, wiring = [], [], []
    for port in model.inputs:
        if not raw and (layout := _image_layout(port)):
            name, source = _fresh("Image", taken), _fresh("prepare", taken)
            inputs.append(f'{name} = "image"')
            steps.append(_prepare_step(source, name, port, layout, free_size))
        else:
            source = _fresh(port.name, taken)
            inputs.append(f"{source} = {_declaration(port, free_size, any_batch=any_batch)}")
        wiring.append(f'{_key(port.name)} = "{source}"')
    names: set[str] = set()
    outputs = [
        f"{_fresh(port.name, names)} = {_quoted(f'model.{port.name}')}"
        f"  # {port.dtype} {list(port.shape)}"
        for port in model.outputs
    ]
    call = f"model = {_quoted(file)}", f"inputs = {{ {', '.join(wiring)} }}"
    return "\n".join(
        [
            f'format = {FORMAT}\ndoc = "Runs a model."\n',
            _section("inputs", inputs),
            *steps,
            _section("steps.model", call),
            _section("outputs", outputs),
        ]
    )


def _section(name: str, lines: Sequence[str]) -> str:
    return "\n".join([f"[{name}]", *lines, ""])


def _image_layout(port: ModelPort) -> str | None:
    if len(port.shape) != 4 or not port.dtype.startswith("float"):
        return None
    return "NCHW" if port.shape[1] == 3 else "NHWC" if port.shape[3] == 3 else None


def _prepare_step(step: str, name: str, port: ModelPort, layout: str, free_size: int) -> str:
    sides = port.shape[2:] if layout == "NCHW" else port.shape[1:3]
    size = [side if side > 0 else max(free_size, 224) for side in sides]
    note = "A guess: the model leaves it open." if -1 in sides else "The model fixes it."
    return _PREPARE.format(step=step, name=name, size=size, size_note=note, layout=layout)


def _declaration(port: ModelPort, free_size: int, *, any_batch: bool) -> str:
    fields = [f'type = "{port.dtype}"']
    shape = [-1, *port.shape[1:]] if any_batch else list(port.shape)
    # A model that declares no shape looks like one that declares a scalar, so an empty shape is
    # left out.
    if shape or port.dtype == "string":
        fields.append(f"shape = {shape}")
    if free_size > 1 and -1 in shape[1:]:
        example = [abs(shape[0]), *(free_size if size < 0 else size for size in shape[1:])]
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
