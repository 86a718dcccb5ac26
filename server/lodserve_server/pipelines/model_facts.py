"""What a pipeline knows about its outputs beyond its signature, for clients that ask."""

from collections.abc import Mapping, Sequence

from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.steps.labels import LabelsStep
from lodserve_server.pipelines.steps.model import ModelStep
from lodserve_server.pipelines.steps.operator import OperatorStep

# The outputs that number the classes of an operator's X, and those that keep them in place.
_CHOICES = {("top_k_v2", "Indices"), ("arg_max", "Out")}
_SCORES = {("softmax", "Out"), ("log_softmax", "Out"), ("sigmoid", "Out")}


def class_names(pipeline: Pipeline) -> dict[str, Sequence[str]]:
    """The labels of each output that holds the scores from which a labels step's classes come."""
    sources = {
        f"{name}.{slot.name}": ((step.operator.signature.name, slot.name), scores)
        for name, step in pipeline.steps.items()
        if isinstance(step, OperatorStep) and isinstance(scores := step.reads.get("X"), str)
        for slot in step.outputs
    }
    by_key: dict[str, Sequence[str]] = {}
    for step in pipeline.steps.values():
        if isinstance(step, LabelsStep):
            key, kinds = step.reads["input"], _CHOICES
            while key in sources and sources[key][0] in kinds:
                key, kinds = sources[key][1], _SCORES
                by_key[key] = step.labels
    return {name: by_key[key] for name, key in pipeline.results.items() if key in by_key}


def model_metadata(pipeline: Pipeline) -> Mapping[str, str]:
    """What the model's exporter recorded, if the pipeline is that model and nothing else."""
    match list(pipeline.steps.values()):
        case [ModelStep() as step]:
            return step.metadata
    return {}
