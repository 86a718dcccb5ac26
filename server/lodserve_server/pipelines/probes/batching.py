"""Finds out whether joining requests into a batch changes their answers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_server.pipelines import batches
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.probes.common import varied
from lodserve_server.pipelines.step import Run
from lodserve_server.pipelines.steps.model import ModelStep
from lodserve_server.pipelines.steps.operator import OperatorStep

_Input = Tensor | list[Tensor]

# These outputs count rows from the start of the whole batch, so batching changes them. They are
# refused by name, because a dry run may leave them empty and show no difference.
_BATCH_POSITIONS = {"Index", "MaxIndex"}


def check_batching(pipeline: Pipeline, run: Run, alone: dict[str, Tensor]) -> None:
    """Refuses batching, or turns it off, unless joined requests get what each gets alone."""
    for name, key in pipeline.results.items():
        step, _, slot = key.partition(".")
        if isinstance(pipeline.steps.get(step), OperatorStep) and slot in _BATCH_POSITIONS:
            raise InvalidArgumentError(f"output {name} holds positions in the whole batch")
    if batches.count_items(pipeline, run.arguments) is None:
        raise InvalidArgumentError("every input must have the same number of items")
    for name, each in pipeline.steps.items():
        if isinstance(each, ModelStep) and each.feeder.mixes_items:
            _turn_off(pipeline, f"the answer of step {name} depends on the whole batch")
            return
    if changed := _changed_output(pipeline, run, alone, _shifted):
        raise InvalidArgumentError(f"output {changed} changes when requests are joined")
    if changed := _changed_output(pipeline, run, alone, _unrelated):
        _turn_off(pipeline, f"output {changed} changes when requests are joined")


def _turn_off(pipeline: Pipeline, reason: str) -> None:
    pipeline.batching = None
    pipeline.findings.broken_rule(f"calls cannot be joined, since {reason}; remove [batching]")


def _changed_output(
    pipeline: Pipeline, run: Run, alone: dict[str, Tensor], vary: Callable[[_Input], _Input]
) -> str | None:
    """Joins the example with another request. Two identical ones would hide a step that mixes."""

    def answer(arguments: dict[str, Any]) -> dict[str, Tensor]:
        return pipeline.run(Run(arguments, memory=run.memory))

    other = run.arguments | {n: vary(run.arguments[n]) for n in pipeline.signature.inputs}
    try:
        other_alone = answer(other)
    except LodserveError:  # The pipeline may refuse the varied inputs, so use the example twice.
        other, other_alone = run.arguments, alone
    items = batches.count_items(pipeline, run.arguments) or 0
    joined = answer(batches.join(pipeline.signature, [other, run.arguments]))
    for got, want in zip(batches.split(joined, [items] * 2), [other_alone, alone], strict=True):
        for name in want:
            if not _alike(got[name].data, want[name].data):
                return name
    return None


def _shifted(value: _Input) -> _Input:
    """Returns an input with as many items, but other floats and longer sequences."""
    if isinstance(value, list):
        return [Tensor(~image.data) for image in value]
    data = value.data + 1 if value.data.dtype.kind == "f" else value.data
    if not value.lod:
        return trusted_tensor(data, ())
    return trusted_tensor(
        data.repeat(2, axis=0), (*value.lod[:-1], offsets_of(2 * np.diff(value.lod[-1])))
    )


def _unrelated(value: _Input) -> _Input:
    """Returns an input of the same shape, with other texts, integers and brightness too."""
    if isinstance(value, list):
        return [Tensor(varied(image.data, image.data.shape, 1)) for image in value]
    return trusted_tensor(varied(value.data, value.data.shape, 1), value.lod)


def _alike(got: Array, want: Array) -> bool:
    if got.shape != want.shape or want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.allclose(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
