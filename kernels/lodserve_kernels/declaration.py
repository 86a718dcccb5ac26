"""The one declaration of an operator, from which validation, metadata and documentation come."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from lodserve_kernels.limits import IN_PROCESS, Limits
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example, Signature, Slot
from lodserve_proto.attributes import Attribute
from lodserve_proto.tensor import Tensors

DECLARED: dict[str, "Operator"] = {}


@dataclass(frozen=True, slots=True)
class Operator:
    kind: ClassVar[str] = "operator"

    signature: Signature
    planner: Callable[..., Plan]

    def plan(
        self, inputs: Tensors, attrs: dict[str, Attribute], limits: Limits = IN_PROCESS
    ) -> Plan:
        elements = limits.check_inputs(self.signature, inputs)
        plan = self.planner(**self.signature.check(inputs, attrs))
        plan.hold_to(limits, elements)
        return plan


def operator(
    *,
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    attrs: Sequence[Attr] = (),
    lod: str,
    example: Example,
) -> Callable[[Callable[..., Plan]], Operator]:
    """Declares an operator with the decorated function's name and docstring.

    The function gets each input and attribute by name, checked against the declaration. It checks
    what depends on several of them, and returns the plan. `lod` says what becomes of the LoD.
    """

    def declare(planner: Callable[..., Plan]) -> Operator:
        signature = Signature(
            planner.__name__,
            inspect.getdoc(planner) or "",
            inputs=inputs,
            outputs=outputs,
            attrs=attrs,
            lod=lod,
            example=example,
        )
        DECLARED[signature.name] = Operator(signature, planner)
        return DECLARED[signature.name]

    return declare
