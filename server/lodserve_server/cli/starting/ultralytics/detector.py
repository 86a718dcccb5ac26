"""The steps for boxes, which the tasks that give more than boxes extend."""

from dataclasses import dataclass
from typing import Literal

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.starting.draft import Draft, quoted
from lodserve_server.cli.starting.ultralytics.export import Export

# A normalised coordinate stays below this, and the cells of a dense head reach past it in pixels.
_LARGEST_SHARE = 4

# `dense` is [N, 4 + classes + extra, M], before NMS. `rows` is [N, M, 6 + extra], from an
# end-to-end head or an NMS inside the model. `queries` is the output of RT-DETR.
Layout = Literal["dense", "rows", "queries"]


@dataclass(frozen=True)
class Found:
    """The values of the detections that pass the thresholds, in the model's coordinates."""

    rows: str
    index: str | None  # Without one, the kept rows' `Index` counts the rows of `rows`.


class Detector:
    """A task overrides `count_extra` and `add_outputs`, and `find` if its boxes are different."""

    doc = "Finds objects in images."
    takes_normalised = True  # Whether the task's steps use `in_pixels` for all coordinates.
    clips = True  # Whether boxes are cut off at the image's edges.

    def __init__(self, export: Export) -> None:
        """The error says why the model's outputs do not fit its metadata."""
        self.export = export
        self.output = export.output(rank=3)
        self.extra = self.count_extra()
        self.layout = self._layout()
        if export.is_normalised and (not self.takes_normalised or self.layout == "queries"):
            raise InvalidArgumentError(
                "init cannot decode this kind of model from a .tflite; export it to ONNX or ncnn"
            )
        if self.layout == "dense":
            self.check_units("boxes", export.samples[self.output][:, :2])

    @property
    def reads(self) -> list[str]:
        return [self.output]

    def count_extra(self) -> int:
        """The values that each prediction has after its classes."""
        return 0

    def write(self, draft: Draft, model: str) -> None:
        draft.doc = self.doc
        draft.attrs["score_threshold"] = "{ default = 0.25, minimum = 0.0 }"
        if self.layout == "dense":
            draft.attrs["nms_threshold"] = "{ default = 0.7, minimum = 0.0, maximum = 1.0 }"
        elif self.export.metadata.has_nms:
            draft.remarks.append(
                "Note: the NMS is inside the model, with the thresholds of its export. "
                "A request can only raise score_threshold."
            )
        found = self.find(draft, model)
        kept = self.refine(draft, model, self._keep(draft, found))
        lines = [f"labels = {quoted(self.export.labels)}", f'input = "{kept}"', "column = 0"]
        draft.detections = kept
        draft.add_output("Out", kept, "`[K, 6]`: class, score, x1, y1, x2, y2 in source pixels.")
        draft.add_output("Labels", draft.add_step("names", lines), "`[K]`: each row's class name.")
        self.add_outputs(draft, model, found, kept)

    def find(self, draft: Draft, model: str) -> Found:
        """Adds the steps that apply `score_threshold` and `nms_threshold`, and no other limit."""
        x, threshold = f"X = {quoted(f'{model}.{self.output}')}", '"$score_threshold"'
        sample = self.export.samples[self.output]
        if self.layout == "rows":
            lines = ['op = "filter_detections"', x, f"min_score = {threshold}"]
            lines += ["columns = [5, 4, 0, 1, 2, 3]  # A row is x1, y1, x2, y2, score, class."]
            step = draft.add_step("rows", lines)
        elif self.layout == "queries":
            lines = ['op = "decode_queries"', x, f'style = "{self._query_style(sample)}"']
            lines += [f"input_size = {list(self.export.size)}", f"score_threshold = {threshold}"]
            step = draft.add_step("decode", [*lines, "keep_top_k = -1"])
        else:
            lines = ['op = "yolo_nms"', x, *[f"extra = {self.extra}"] * bool(self.extra)]
            lines += [f"score_threshold = {threshold}", 'nms_threshold = "$nms_threshold"']
            lines += ["keep_top_k = -1  # The limit comes later, once the classes are picked."]
            step = draft.add_step("nms", lines)
        return Found(self.in_pixels(draft, "map_boxes", step), f"{step}.Index")

    def refine(self, draft: Draft, model: str, kept: str) -> str:
        """Adds any steps that may still drop rows. Returns the step that has the final `Out`."""
        return kept

    def add_outputs(self, draft: Draft, model: str, found: Found, kept: str) -> None:
        """Adds what the task gives beside boxes. `kept` is the step that `refine` returned."""

    def gather_extra(
        self, draft: Draft, model: str, kept: str, name: str, shape: list[int] | None = None
    ) -> str:
        """Adds a step that gives the extra values of the kept rows."""
        axis, start = (2, 4 + self.export.classes) if self.layout == "dense" else (1, 6)
        lines = ['op = "gather_rows"', f"X = {quoted(f'{model}.{self.output}')}"]
        lines += [f'Index = "{kept}.Index"', f"axis = {axis}"]
        lines += [f"columns = {[start, start + self.extra]}"]
        return draft.add_step(name, lines + [f"shape = {shape}"] * bool(shape))

    def in_pixels(self, draft: Draft, op: str, value: str) -> str:
        """Scales normalised coordinates with map_boxes or map_points. Others pass as they are."""
        if not self.export.is_normalised:
            return value
        height, width = self.export.size
        lines = [f"constant = {[1 / width, 1 / height, 0.0, 0.0, float(width), float(height)]}"]
        comment = "The model's coordinates are shares of its input's width and height."
        shares = draft.add_step("shares", [*lines, f'for_each = "{draft.prepare}"'], comment)
        lines = [f'op = "{op}"', f'X = "{value}"', f'Transform = "{shares}"', "clip = false"]
        return draft.add_step("pixels", lines)

    def check_units(self, what: str, coordinates: Array) -> None:
        """Refuses a dense head whose sample is not in the units that its format usually has."""
        largest = float(abs(coordinates).max(initial=0))
        if largest and (largest < _LARGEST_SHARE) != self.export.is_normalised:
            usual = "shares of the input's size" if self.export.is_normalised else "pixels"
            raise InvalidArgumentError(f"its {what} reach {largest:.3g}, so they are not {usual}")

    def _keep(self, draft: Draft, found: Found) -> str:
        draft.attrs |= {
            "keep_top_k": "300",
            "classes": f"{{ default = [], labels = {quoted(self.export.labels)} }}",
            "zone": "[]  # A polygon in source pixels: [x1, y1, x2, y2, x3, y3, ...].",
            "anchor": '"center"  # The point of a box that the zone tests, or "bottom_center".',
        }
        lines = ['op = "filter_detections"', f'X = "{found.rows}"']
        lines += [f'Index = "{found.index}"'] * bool(found.index)
        lines += [f'Transform = "{draft.prepare}.Transform"'] + ["clip = false"] * (not self.clips)
        lines += [f'{name} = "${name}"' for name in ("classes", "zone", "anchor", "keep_top_k")]
        return draft.add_step("kept", lines)

    def _layout(self) -> Layout:
        """The shape decides first, since some formats cannot export the head that was asked for."""
        metadata, classes = self.export.metadata, self.export.classes
        shape = self.export.samples[self.output].shape
        if metadata.is_detr:
            if not self.extra and shape[2] in (6, 4 + classes):
                return "queries"
            wanted = f"[N, M, {4 + classes}] or [N, M, 6]"
        else:
            is_dense, is_rows = shape[1] == 4 + classes + self.extra, shape[2] == 6 + self.extra
            if is_rows and (metadata.is_end_to_end or metadata.has_nms):
                return "rows"
            if is_dense:
                return "dense"
            # Older YOLOv10 exports do not say that they are end-to-end. The last of their six
            # values is a whole number, which tells them from a transposed head of two classes.
            if is_rows and not (self.export.samples[self.output][..., 5] % 1).any():
                return "rows"
            wanted = f"[N, {4 + classes + self.extra}, M] or [N, M, {6 + self.extra}]"
        raise InvalidArgumentError(
            f"{self.output} is {list(shape)}, but {metadata.task} with {classes} classes "
            f"gives {wanted}"
        )

    def _query_style(self, sample: Array) -> str:
        """With two classes both styles have six values, but only a class is always whole."""
        is_rows = self.export.classes != 2 or not (sample[..., -1] % 1).any()
        return "rows" if sample.shape[2] == 6 and is_rows else "probabilities"
