"""A call's final results, with what the pipeline's steps tell about their meaning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lodserve_kernels.registry import find_operator
from lodserve_proto.tensor import Tensor
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.step import Run
from lodserve_server.pipelines.steps.labels import LabelsStep
from lodserve_server.pipelines.steps.operator import OperatorStep

_THRESHOLDS = ("score_threshold", "post_threshold", "min_score", "min_confidence")


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Tensor]
    # The classes and scores of a top_k step stand in for the outputs that are made of them.
    rankings: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    threshold: float = 0.0  # The score below which the pipeline drops a box.
    names: frozenset[str] = frozenset()  # These outputs hold class names rather than free text.


def read_result(pipeline: Pipeline, arguments: dict[str, Any]) -> Result:
    ranked: dict[str, tuple[Tensor, Tensor]] = {}
    operators = {n: step for n, step in pipeline.steps.items() if isinstance(step, OperatorStep)}

    def observe(name: str, outputs: Mapping[str, Any]) -> None:
        if name in operators and operators[name].operator is find_operator("top_k"):
            ranked[name] = outputs["Indices"], outputs["Out"]

    outputs, rankings, names = pipeline.run(Run(arguments), observe), {}, set()
    for output, key in pipeline.results.items():
        source = key.partition(".")[0]
        if isinstance(step := pipeline.steps.get(source), LabelsStep) and not step.joins:
            source = step.reads["input"].partition(".")[0]
            names.add(output)
        if source in ranked:
            rankings[source] = ranked[source]
            del outputs[output]
    attrs = [step.attrs.given(arguments) for step in operators.values()]
    limits = [each.get(name) for each in attrs for name in _THRESHOLDS]
    threshold = max((limit for limit in limits if isinstance(limit, int | float)), default=0.0)
    return Result(outputs, rankings, threshold, frozenset(names))
