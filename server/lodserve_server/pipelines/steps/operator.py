"""A step that is a built-in operator."""

from dataclasses import replace

from lodserve_kernels.limits import UNLIMITED
from lodserve_kernels.registry import find_operator
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.pipelines.scope import Scope, StepAttrs
from lodserve_server.pipelines.step import Run
from lodserve_server.pipelines.table import Table


class OperatorStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        self.operator = find_operator(table.require("op", str))
        signature = self.operator.signature
        table.allow(["op", *signature.inputs, *signature.attrs])
        self.outputs = list(signature.outputs.values())
        self.reads: dict[str, str | list[str]] = {
            slot: [scope.key(item, slot) for item in value]
            if isinstance(value, list)
            else scope.key(value, slot)
            for slot, value in table.values.items()
            if slot in signature.inputs
        }
        given = {key: value for key, value in table.values.items() if key in signature.attrs}
        self.attrs = StepAttrs(given, scope)
        for key, value in self.attrs.fixed.items():
            signature.attrs[key].check(value)
        for key, name in self.attrs.variable.items():
            scope.adopt(name, signature.attrs[key])
        if missing := [name for name in signature.required if name not in table.values]:
            raise InvalidArgumentError(f"{signature.name} also needs {', '.join(missing)}")
        # The limit on tensors is for requests. One tensor of a request may hold many images.
        self._limits = replace(scope.resources.limits, max_tensors=UNLIMITED)

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        attrs = self.attrs.given(run.arguments)
        if isinstance(images := self.reads.get("Image"), str):
            attrs |= run.frame_attrs.get(images, {})
        plan = self.operator.plan(inputs, attrs, self._limits)
        size = plan.scratch + sum(output.nbytes for output in plan.outputs.values())
        run.memory.take(size, self.operator.signature.name)
        return plan.run_here()
