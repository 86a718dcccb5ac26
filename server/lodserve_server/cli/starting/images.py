"""Tells which of a model's inputs take images, and writes the step that prepares them."""

from collections.abc import Sequence
from dataclasses import dataclass

from lodserve_server.cli.starting.draft import Draft
from lodserve_server.runtimes.model import ModelPort

_SMALLEST_GREY_SIDE = 8
_USUAL_SIDE = 224
_UNIT_SCALE = 1 / 255


@dataclass(frozen=True)
class Preparation:
    """How a model's images were prepared in training, as far as the file `source` says."""

    source: str = ""
    size: tuple[int, int] | None = None
    fit: str = "stretch"
    short_side: int = 0
    swap_rb: bool = False
    scale: float = _UNIT_SCALE
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    sampling: str = "bilinear"
    decodes_as_opencv: bool = False  # At full size, and with any alpha dropped.


@dataclass(frozen=True)
class ImageInput:
    port: ModelPort
    layout: str
    channels: int

    @property
    def sides(self) -> tuple[int, ...]:
        return self.port.shape[2:] if self.layout == "NCHW" else self.port.shape[1:3]

    def size(self, known: Preparation, free_size: int) -> list[int]:
        usual = known.size or [max(free_size, _USUAL_SIDE)] * 2
        return [side if side > 0 else other for side, other in zip(self.sides, usual, strict=True)]

    def write(self, draft: Draft, known: Preparation, size: list[int]) -> str:
        """Adds the input and its step, and returns the step's name."""
        name = draft.fresh("Image")
        draft.inputs[name] = '"image"'
        if known.decodes_as_opencv:
            draft.inputs[name] = (
                '{ type = "image", background = "none", reduce = false }'
                "  # reduce = true decodes a large JPEG faster, and shifts the scores a little."
            )
        is_guess = -1 in self.sides and not known.size
        note = "A guess: the model leaves it open." if is_guess else "The model fixes it."
        if -1 in self.sides and known.size:
            note = "The model leaves it open."
        fit = f'fit = "{known.fit}"'
        if known.fit == "stretch" and not known.source:
            fit += '  # Or "letterbox", as most detectors want, or "center_crop" for classifiers.'
        lines = ['op = "prepare_image"', f'Image = "{name}"']
        lines += [f"size = {size}  # Height and width. {note}", f'layout = "{self.layout}"', fit]
        lines += [f"short_side = {known.short_side}"] * bool(known.short_side)
        lines += [f'sampling = "{known.sampling}"'] * (known.sampling != "bilinear")
        comment = "A model's file does not say how its images were prepared in training."
        comment = f"These values follow {known.source}." if known.source else f"{comment} Match it."
        step = draft.add_step("prepare", lines + self._values(known), comment)
        if is_guess:
            draft.remarks.append(
                f"The size {size} is a guess, since the model does not give one. "
                f"Set `size` under [steps.{step}] to the one that it was trained on."
            )
        return step

    def _values(self, known: Preparation) -> list[str]:
        swap = f"swap_rb = {str(known.swap_rb).lower()}"
        colour = f"{swap}  # true for a model trained on BGR, as OpenCV reads it."
        lines = ["channels = 1" if self.channels == 1 else colour]
        if self.port.dtype == "uint8":
            return [*lines, 'dtype = "uint8"  # The model takes the pixels as they are, 0 to 255.']
        lines.append("# Each value is (pixel * scale - mean) / std.")
        if self.port.value_range and not known.source:
            low, high = self.port.value_range
            note = f"These values cover the model's quantised range, {low:.4g} to {high:.4g}."
            mean = f"mean = {[round(0.0 - low, 9)] * self.channels}"
            scale = f"scale = {round((high - low) / 255, 12)}  # {note}"
            return [*lines, scale, mean, f"std = {[1.0] * self.channels}"]
        hint = "  # 1/255. Use 1.0 for a model that takes 0 to 255." * (known.scale == _UNIT_SCALE)
        mean = f"mean = {list(known.mean) or [0.0] * self.channels}"
        std = f"std = {list(known.std) or [1.0] * self.channels}"
        if self.channels == 3 and not known.source:
            mean += "  # ImageNet's is [0.485, 0.456, 0.406]."
            std += "  # ImageNet's is [0.229, 0.224, 0.225]."
        return [*lines, f"scale = {known.scale}{hint}", mean, std]


def as_image(port: ModelPort, inputs: Sequence[ModelPort]) -> ImageInput | None:
    """`inputs` are all of the model's."""
    if len(port.shape) != 4 or not port.dtype.startswith(("float", "uint8")):
        return None
    _, first, height, last = port.shape
    if 3 in (first, last):
        return ImageInput(port, "NCHW" if first == 3 else "NHWC", 3)
    # Beside another input of rank 4, one with a single channel is more likely a mask.
    is_alone = sum(len(each.shape) == 4 for each in inputs) == 1
    sides = (height, last if first == 1 else first)
    if is_alone and 1 in (first, last) and not any(0 < n < _SMALLEST_GREY_SIDE for n in sides):
        return ImageInput(port, "NCHW" if first == 1 else "NHWC", 1)
    return None
