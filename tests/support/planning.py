"""Counts how often operators are planned."""

from collections import Counter
from dataclasses import replace
from functools import wraps

from lodserve_kernels.plan_cache import PlanCache
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.tensor import as_tensors


def count_plans(monkeypatch):
    """Gives every operator an empty cache, and returns a live count of plans by operator."""
    counts = Counter()

    def counted(planner):
        @wraps(planner)
        def plan(**arguments):
            counts[planner.__name__] += 1
            return planner(**arguments)

        return plan

    for operator in OPERATORS.values():
        monkeypatch.setattr(operator, "planner", counted(operator.planner))
        monkeypatch.setattr(operator, "cache", PlanCache(operator.signature, operator.plan_inputs))
    return counts


def declared_example(signature):
    """The example's arguments in the declared dtypes, since only such a call has its plan kept."""
    inputs = {
        name: replace(signature.inputs[name], unrounded=False).check(value)
        for name, value in as_tensors(signature.example.inputs).items()
    }
    return signature.check(inputs, signature.example.attrs)
