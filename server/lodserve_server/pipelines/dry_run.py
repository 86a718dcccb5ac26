"""Runs a pipeline on made-up inputs, to find its errors and warm it up before it serves."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InternalError, InvalidArgumentError, LodserveError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, as_tensors, trusted_tensor
from lodserve_server.pipelines import batches
from lodserve_server.pipelines.loading import FILE_NAME
from lodserve_server.pipelines.memory import Reservation
from lodserve_server.pipelines.pipeline import Observer, Pipeline
from lodserve_server.pipelines.step import ExaminingStep, Run, Trace
from lodserve_server.pipelines.steps.operator import OperatorStep
from lodserve_server.pipelines.table import inside

# These outputs count rows from the start of the whole batch, so batching changes them. They are
# refused by name, because a dry run may leave them empty and show no difference.
_BATCH_POSITIONS = {"Index", "MaxIndex"}


def dry_run(
    pipeline: Pipeline, observe: Observer | None = None, memory: Reservation | None = None
) -> Run:
    """Runs the pipeline once, and narrows each output's declaration to the dtype and rank seen."""
    signature = pipeline.signature
    assert signature.example
    with inside(f"{signature.name}/{FILE_NAME}: dry run"):
        try:
            run = Run(
                signature.check(as_tensors(signature.example.inputs), {}),
                memory=memory or Reservation(),
            )
            outputs = _examine(pipeline, run, observe)
            if pipeline.batching:
                with inside("batching"):
                    _check_batching(pipeline, run, outputs)
        except InternalError as error:
            cause = error.__cause__
            failed = str(error).partition(";")[0]
            raise InvalidArgumentError(f"{failed}: {type(cause).__name__}: {cause}") from cause
    for name, tensor in outputs.items():
        slot, rank = signature.outputs[name], tensor.data.ndim
        dtypes = slot.dtypes if len(slot.dtypes) == 1 else (dtype_name(tensor.data),)
        signature.outputs[name] = dataclasses.replace(slot, dtypes=dtypes)
        if all(each.rank[0] == each.rank[1] or each.is_list for each in signature.inputs.values()):
            signature.outputs[name] = dataclasses.replace(slot, dtypes=dtypes, rank=(rank, rank))
    return run


def _examine(pipeline: Pipeline, run: Run, observe: Observer | None) -> dict[str, Tensor]:
    """Makes the first pass, and lets the steps test their guesses on what it saw."""
    values = {name: run.arguments[name] for name in pipeline.signature.inputs}

    def record(step: str, outputs: Mapping[str, Tensor | list[Tensor]]) -> None:
        values.update({f"{step}.{slot}": value for slot, value in outputs.items()})
        if observe:
            observe(step, outputs)

    outputs = pipeline.run(run, record)
    for name, step in pipeline.steps.items():
        if isinstance(step, ExaminingStep):
            with inside(f"step {name}"):
                step.examine(name, Trace(run, pipeline.steps, values))
    return outputs


def _check_batching(pipeline: Pipeline, run: Run, alone: dict[str, Tensor]) -> None:
    """Raises an error unless two joined requests get the same results as each gets alone."""
    for name, key in pipeline.results.items():
        step, _, slot = key.partition(".")
        if isinstance(pipeline.steps.get(step), OperatorStep) and slot in _BATCH_POSITIONS:
            raise InvalidArgumentError(f"output {name} holds positions in the whole batch")
    items = batches.count_items(pipeline.signature, run.arguments)
    if items is None:
        raise InvalidArgumentError("every input must have the same number of items")
    other = run.arguments | {n: _varied(run.arguments[n]) for n in pipeline.signature.inputs}
    try:
        other_alone = pipeline.run(Run(other, memory=run.memory))
    except LodserveError:  # The pipeline may refuse the varied inputs, so use the example twice.
        other, other_alone = run.arguments, alone
    joined = batches.join(pipeline.signature, [other, run.arguments])
    parts = batches.split(pipeline.run(Run(joined, memory=run.memory)), [items] * 2)
    for got, want in zip(parts, [other_alone, alone], strict=True):
        for name in want:
            if not _alike(got[name].data, want[name].data):
                raise InvalidArgumentError(f"output {name} changes when requests are joined")


def _varied(value: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    """Returns an input with as many items, but other values and longer sequences.

    Joining two identical requests would hide a step that mixes their items.
    """
    if isinstance(value, list):
        return [Tensor(~image.data) for image in value]
    data = value.data + 1 if value.data.dtype.kind == "f" else value.data
    if not value.lod:
        return trusted_tensor(data, ())
    return trusted_tensor(
        data.repeat(2, axis=0), (*value.lod[:-1], offsets_of(2 * np.diff(value.lod[-1])))
    )


def _alike(got: Array, want: Array) -> bool:
    if got.shape != want.shape or want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.allclose(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
