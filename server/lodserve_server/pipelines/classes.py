"""Counts the classes behind a value, by following its class numbers back through the steps."""

from typing import Any, NamedTuple

from lodserve_kernels.origins import Chosen
from lodserve_proto.tensor import Tensor
from lodserve_server.pipelines.step import Trace
from lodserve_server.pipelines.steps.operator import OperatorStep


class Classes(NamedTuple):
    total: int
    step: str  # The step that chooses among them.
    blank: int | None
    background: int | None


def find_classes(key: str, column: int | None, trace: Trace) -> Classes | None:
    """Reads only shapes, so the value may have no rows. None if no operator chose the numbers."""
    blank = None
    while True:
        name, _, output = key.partition(".")
        step = trace.steps.get(name)
        if not isinstance(step, OperatorStep) or step.operator.origins is None:
            return None
        inputs = {slot: _look_up(read, trace) for slot, read in step.reads.items()}
        arguments = step.operator.signature.check(inputs, step.attrs.given(trace.run.arguments))
        origin = step.operator.origins(arguments).get(output)
        if origin is None:
            return None
        blank = origin.blank if blank is None else blank
        read = step.reads[origin.source]
        source = read if isinstance(read, str) else read[0]
        shape = _shape(trace.values[source])
        if isinstance(origin, Chosen):
            if origin.column not in (None, column):
                return None
            return Classes(shape[origin.axis] - origin.others, name, blank, origin.background)
        if _shape(trace.values[key])[1:] == (1,):
            column = 0
        column = None if column is None or len(shape) != 2 else column + origin.first_column
        key = source


def _look_up(read: str | list[str], trace: Trace) -> Any:
    return trace.values[read] if isinstance(read, str) else [trace.values[key] for key in read]


def _shape(value: Tensor | list[Tensor]) -> tuple[int, ...]:
    return (value if isinstance(value, Tensor) else value[0]).data.shape
