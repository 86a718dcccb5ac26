"""Tells whether a model is plainly a classifier, so that `init` can name its classes."""

from dataclasses import dataclass

import numpy as np

from lodserve_proto.dtypes import NUMPY_DTYPES, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.starting.draft import Draft, quoted
from lodserve_server.pipelines.probes.common import varied
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.model import Model, ModelPort

_OPEN_SIZE = 224
_TOP_CLASSES = 5


@dataclass(frozen=True)
class Classifier:
    output: str
    classes: int
    gives_probabilities: bool
    labels: str  # The file's name in the pipeline's folder.

    @property
    def reads(self) -> list[str]:
        return [self.output]

    def write(self, draft: Draft, model: str) -> None:
        scores = f"{model}.{self.output}"
        if not self.gives_probabilities:
            op = 'op = "softmax"  # Leave this step out if the model ends in a sigmoid.'
            scores = draft.add_step("softmax", [op, f"X = {quoted(scores)}"])
        draft.attrs["k"] = str(min(self.classes, _TOP_CLASSES))
        best = draft.add_step("best", ['op = "top_k"', f"X = {quoted(scores)}", 'k = "$k"'])
        lines = [f"labels = {quoted(self.labels)}", f'input = "{best}.Indices"']
        draft.outputs["Labels"] = quoted(draft.add_step("names", lines))
        draft.outputs |= {"Scores": f'"{best}.Out"', "Classes": f'"{best}.Indices"'}


def as_classifier(model: Model, labels: str) -> Classifier:
    """Runs the model once. The error says why it is not plainly a classifier."""
    scores = [port for port in model.outputs if port.dtype.startswith("float")]
    if len(scores) != 1:
        raise InvalidArgumentError(f"the model has {len(scores)} float outputs, not one of scores")
    feeds = {
        port.name: varied(np.zeros(0, NUMPY_DTYPES.get(port.dtype, object)), _shape(port), 0)
        for port in model.inputs
    }
    result = model.run(feeds, Run({}))[model.outputs.index(scores[0])]
    first = model.inputs[0]
    # An open number of rows for a fixed batch means a row for each detection.
    has_rows = first.shape[:1] == (-1,) or scores[0].shape[:1] != (-1,)
    if result.ndim != 2 or list(result.shape[:1]) != _shape(first)[:1] or not has_rows:
        raise InvalidArgumentError(f"its output is {list(scores[0].shape)}, not [N, classes]")
    if result.shape[1] < 2:
        raise InvalidArgumentError("its output has one score, not one for each class")
    return Classifier(scores[0].name, result.shape[1], sums_to_one(result), labels)


def sums_to_one(scores: Array) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(1, np.float64), 1, atol=1e-2))


def _shape(port: ModelPort) -> list[int]:
    return [n if n > 0 else _OPEN_SIZE if axis else 1 for axis, n in enumerate(port.shape)]
