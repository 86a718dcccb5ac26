"""Runs a pipeline on made-up inputs, to find its errors and warm it up before it serves."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lodserve_kernels.signature import Slot
from lodserve_proto.attributes import Attribute
from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InternalError, InvalidArgumentError
from lodserve_proto.tensor import Tensor, as_tensors
from lodserve_server.pipelines.feeders import fits
from lodserve_server.pipelines.loading import FILE_NAME
from lodserve_server.pipelines.memory import Reservation
from lodserve_server.pipelines.pipeline import Observer, Pipeline
from lodserve_server.pipelines.probes.batching import check_batching
from lodserve_server.pipelines.probes.heads import misread_heads
from lodserve_server.pipelines.step import ExaminingStep, Run, Trace
from lodserve_server.pipelines.steps.images import ImageStep
from lodserve_server.pipelines.steps.model import ModelStep
from lodserve_server.pipelines.table import inside


def dry_run(
    pipeline: Pipeline, observe: Observer | None = None, memory: Reservation | None = None
) -> Run:
    """Runs the pipeline once, and narrows each output's declaration to what it saw."""
    signature = pipeline.signature
    with inside(f"{signature.name}/{FILE_NAME}: dry run"):
        try:
            run = Run(example_arguments(pipeline, {}), memory=memory or Reservation())
            outputs = _examine(pipeline, run, observe)
            if pipeline.batching:
                with inside("batching"):
                    check_batching(pipeline, run, outputs)
        except InternalError as error:
            cause = error.__cause__
            failed = str(error).partition(";")[0]
            raise InvalidArgumentError(f"{failed}: {type(cause).__name__}: {cause}") from cause
    for name, tensor in outputs.items():
        signature.outputs[name] = _narrow(pipeline, name, tensor.data)
    return run


def example_arguments(pipeline: Pipeline, attrs: Mapping[str, Attribute]) -> dict[str, Any]:
    """The made-up inputs with these attributes, which also decide the frames' pixel format."""
    signature = pipeline.signature
    assert signature.example
    arguments = signature.check(as_tensors(signature.example.inputs), attrs)
    for name, step in pipeline.steps.items():
        if isinstance(step, ImageStep):
            arguments[name] = [step.frame_format(arguments).example()]
    return arguments


def _examine(pipeline: Pipeline, run: Run, observe: Observer | None) -> dict[str, Tensor]:
    """Makes the first pass, and lets the steps test their guesses on what it saw."""
    values = {name: run.arguments[name] for name in pipeline.signature.inputs}

    def record(step: str, outputs: Mapping[str, Tensor | list[Tensor]]) -> None:
        values.update({f"{step}.{slot}": value for slot, value in outputs.items()})
        if observe:
            observe(step, outputs)

    outputs = pipeline.run(run, record)
    trace = Trace(run, pipeline.steps, values)
    misread = list(misread_heads(trace))
    for problem in misread:
        pipeline.findings.warn(problem)
    try:
        for name, step in pipeline.steps.items():
            if isinstance(step, ExaminingStep):
                with inside(f"step {name}"):
                    step.examine(name, trace)
    except InvalidArgumentError as error:
        if not misread:
            raise
        # A failed load shows no warnings, and a misread head is why the labels do not fit.
        raise InvalidArgumentError(f"{error}. The likely cause is in {misread[0]}") from error
    return outputs


def _narrow(pipeline: Pipeline, name: str, seen: Array) -> Slot:
    """Returns an output's declaration, with its dtype, rank and shape as far as they are known."""
    slot, key = pipeline.signature.outputs[name], pipeline.results[name]
    if len(slot.dtypes) > 1:
        slot = dataclasses.replace(slot, dtypes=(dtype_name(seen),))
    step, _, output = key.partition(".")
    if isinstance(model := pipeline.steps.get(step), ModelStep):
        shape = next((each.shape for each in model.outputs if each.name == output), None)
        if shape and fits(seen.shape, shape):
            return dataclasses.replace(slot, rank=(seen.ndim, seen.ndim), shape=shape)
    inputs = pipeline.signature.inputs.values()
    if all(each.rank[0] == each.rank[1] or each.is_list for each in inputs):
        return dataclasses.replace(slot, rank=(seen.ndim, seen.ndim))
    return slot
