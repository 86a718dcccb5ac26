"""The steps for masks."""

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.starting.draft import Draft, quoted
from lodserve_server.cli.starting.ultralytics.detector import Detector, Found
from lodserve_server.cli.starting.ultralytics.export import Export


class Segment(Detector):
    doc = "Finds objects and their masks in images."

    def __init__(self, export: Export) -> None:
        self._prototypes = export.output(rank=4)
        shape = export.samples[self._prototypes].shape
        self._channels_last = _has_channels_last(shape, export)
        self._depth: int = shape[3 if self._channels_last else 1]
        super().__init__(export)

    @property
    def reads(self) -> list[str]:
        return [self.output, self._prototypes]

    def count_extra(self) -> int:
        return self._depth

    def refine(self, draft: Draft, model: str, kept: str) -> str:
        prototypes = f"{model}.{self._prototypes}"
        if self._channels_last:
            lines = ['op = "transpose"', f"X = {quoted(prototypes)}", "axis = [0, 3, 1, 2]"]
            prototypes = draft.add_step("prototypes", lines)
        coefficients = self.gather_extra(draft, model, kept, "coefficients")
        lines = ['op = "decode_masks"', f"Prototypes = {quoted(prototypes)}"]
        lines += [f'Coefficients = "{coefficients}"', f'Boxes = "{kept}"']
        lines += [f'Transform = "{draft.prepare}.Transform"']
        lines += [f"input_size = {list(self.export.size)}"]
        lines += ["drop_empty = true  # Ultralytics leaves out an object whose mask has no pixel."]
        return draft.add_step("masks", lines)

    def add_outputs(self, draft: Draft, model: str, found: Found, kept: str) -> None:
        doc = "`[R, 3]`: each mask's runs, as y, x_start, x_end."
        draft.add_output("Masks", f"{kept}.Masks", doc)
        (image,) = draft.inputs
        doc = "`[N, 2]`: each image's height and width."
        draft.add_output("SourceSize", f"{image}.SourceSize", doc)


def _has_channels_last(shape: tuple[int, ...], export: Export) -> bool:
    """The grid has the input's proportions. Where both orders fit, only a .tflite is NHWC."""
    height, width = export.size
    is_first, is_last = (h * width == w * height for h, w in (shape[2:], shape[1:3]))
    if not (is_first or is_last):
        raise InvalidArgumentError(
            f"its prototypes are {list(shape)}, which is no grid over an input of {[height, width]}"
        )
    return is_last and (export.is_normalised or not is_first)
