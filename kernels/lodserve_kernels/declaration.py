"""The one declaration of an operator, from which validation, metadata and documentation come."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lodserve_kernels.limits import IN_PROCESS, Limits
from lodserve_kernels.origins import Origins
from lodserve_kernels.plan import Plan
from lodserve_kernels.plan_cache import PlanCache
from lodserve_kernels.signature import Attr, Example, Signature, Slot
from lodserve_proto.attributes import Attribute
from lodserve_proto.tensor import Tensors

DECLARED: dict[str, "Operator"] = {}


class Operator:
    def __init__(
        self, signature: Signature, planner: Callable[..., Plan], origins: Origins | None = None
    ) -> None:
        self.signature = signature
        self.planner = planner
        self.origins = origins
        self.cache = PlanCache(signature, self.plan_inputs)

    def plan(
        self, inputs: Tensors, attrs: dict[str, Attribute], limits: Limits = IN_PROCESS
    ) -> Plan:
        """Checks, plans and limits a call, unless the cache has done so for one like it."""
        return self.cache.plan(inputs, attrs, limits)

    def plan_afresh(
        self, inputs: Tensors, attrs: dict[str, Attribute], limits: Limits = IN_PROCESS
    ) -> Plan:
        return self.plan_inputs(inputs, self.signature.check_attrs(attrs), limits)

    def plan_inputs(self, inputs: Tensors, checked_attrs: dict[str, Any], limits: Limits) -> Plan:
        elements = limits.check_inputs(self.signature, inputs)
        plan = self.planner(**self.signature.with_inputs(checked_attrs, inputs))
        plan.hold_to(limits, elements)
        return plan


def operator(
    *,
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    attrs: Sequence[Attr] = (),
    lod: str,
    example: Example,
    origins: Origins | None = None,
) -> Callable[[Callable[..., Plan]], Operator]:
    """Declares an operator with the decorated function's name and docstring.

    The function gets each input and attribute by name, checked against the declaration. It checks
    what depends on several of them, and returns the plan. `lod` says what becomes of the LoD.
    `origins` is for an operator whose outputs may hold class numbers.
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
        DECLARED[signature.name] = Operator(signature, planner, origins)
        return DECLARED[signature.name]

    return declare
