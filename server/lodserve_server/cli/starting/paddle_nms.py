"""Finds the NMS that ends a Paddle program, so that our operator can take its place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lodserve_server.cli.starting.draft import Draft, quoted
from lodserve_server.cli.starting.paddle_export import SIZE_INPUTS
from lodserve_server.runtimes.openvino_graph import port_names, read_graph

# Each of OpenVINO's operations has our operator, and that operator's output for the counts.
_OPERATORS = {
    "MatrixNms": ("matrix_nms", "RoisNum"),
    "MulticlassNms": ("multiclass_nms3", "NmsRoisNum"),
}
# Paddle's attributes are ours. OpenVINO keeps their values, and renames some.
_ATTRS = {
    "score_threshold": "score_threshold",
    "post_threshold": "post_threshold",
    "nms_threshold": "iou_threshold",
    "nms_eta": "nms_eta",
    "nms_top_k": "nms_top_k",
    "keep_top_k": "keep_top_k",
    "background_label": "background_class",
    "normalized": "normalized",
    "use_gaussian": "decay_function",
    "gaussian_sigma": "gaussian_sigma",
}
# Paddle's exporter passes each output through a `scale` of 1 with a bias of 0.
_NEUTRAL = {"Multiply": 1, "Add": 0}


class CannotCutError(Exception):
    """The program has an NMS that must stay inside it."""


@dataclass(frozen=True)
class PaddleNms:
    op: str
    attrs: dict[str, str]
    reads: tuple[str, str]  # The tensors of boxes and of scores.
    results: tuple[str, ...]  # The operator's outputs that the pipeline gives beside `Out`.
    cut: tuple[str, ...]  # The model step's `outputs`.
    takes_sizes: bool
    labels: str | None = None

    def write(self, draft: Draft, model: str) -> None:
        draft.doc = "Runs a detector."
        draft.attrs |= self.attrs
        boxes, scores = (quoted(f"{model}.{name}") for name in self.reads)
        lines = [f'op = "{self.op}"', f"BBoxes = {boxes}", f"Scores = {scores}"]
        lines += [f'{name} = "${name}"' for name in self.attrs]
        nms = draft.add_step("nms", lines, "This step takes the place of the model's own NMS.")
        rows, units = f"{nms}.Out", ""
        # PaddleDetection's boxes are in pixels even where it leaves `normalized` on.
        if draft.prepare and (self.takes_sizes or self.attrs["normalized"] == "false"):
            lines = ['op = "map_boxes"', f'X = "{rows}"']
            lines += [f'Transform = "{draft.prepare}.Transform"']
            lines += ["clip = false  # true keeps each box inside its image."]
            rows, units = draft.add_step("boxes", lines), " in the image's pixels"
        draft.detections = rows
        draft.outputs["Out"] = f'"{rows}"  # [K, 6]: class, score, x1, y1, x2, y2{units}'
        draft.outputs |= {name: f'"{nms}.{name}"' for name in self.results}
        if self.labels:
            lines = [f"labels = {quoted(self.labels)}", f'input = "{nms}.Out"', "column = 0"]
            draft.outputs["Labels"] = quoted(draft.add_step("names", lines))
        draft.remarks.append(
            f"The model is cut before its {self.op}, which runs as the step {nms}. "
            "A request can override its values in [attrs]."
        )


def find_nms(path: Path) -> PaddleNms | None:
    graph = read_graph(path)
    found = [node for node in graph.get_ordered_ops() if node.get_type_name() in _OPERATORS]
    if not found:
        return None
    if len(found) > 1:
        raise CannotCutError(f"the model has {len(found)} NMS operators")
    nms = found[0]
    op, counts = _OPERATORS[nms.get_type_name()]
    if len(nms.inputs()) > 2:
        raise CannotCutError(f"its {op} has other boxes for each class")
    if not all(value.names for value in nms.input_values()):
        raise CannotCutError(f"the inputs of the model's {op} have no names")
    out, index, count = (_results_of(output, op) for output in nms.outputs())
    others = [
        name
        for name, result in zip(port_names(graph.outputs, "output"), graph.results, strict=True)
        if result.name not in out | index | count
    ]
    boxes, scores = (min(value.names) for value in nms.input_values())
    values = nms.get_attributes()
    return PaddleNms(
        op,
        {ours: _toml(values[theirs]) for ours, theirs in _ATTRS.items() if theirs in values},
        (boxes, scores),
        (counts, "Index") if index else (counts,),
        tuple(dict.fromkeys([boxes, scores, *others])),
        any(port.any_name in SIZE_INPUTS for port in graph.inputs),
    )


def _results_of(output: Any, op: str) -> set[str]:
    """Names the graph's results that are copies of `output`. Nothing else may read it."""
    results = set()
    for reader in (target.get_node() for target in output.get_target_inputs()):
        if reader.get_type_name() == "Result":
            results.add(reader.name)
        elif _is_copy(reader):
            results |= _results_of(reader.output(0), op)
        else:
            raise CannotCutError(f"the model goes on to compute with the results of its {op}")
    return results


def _is_copy(node: Any) -> bool:
    if node.get_type_name() not in _NEUTRAL:
        return False
    operand = node.input_value(1).get_node()
    is_constant = operand.get_type_name() == "Constant"
    return is_constant and bool(np.all(operand.data == _NEUTRAL[node.get_type_name()]))


def _toml(value: bool | int | float | str) -> str:
    if isinstance(value, str):
        value = value == "gaussian"
    # NumPy prints the shortest decimal that gives the same float32.
    return str(np.float32(value) if isinstance(value, float) else value).lower()
