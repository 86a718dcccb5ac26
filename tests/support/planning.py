"""Counts how often operators are planned."""

from collections import Counter
from functools import wraps

from lodserve_kernels.plan_cache import PlanCache
from lodserve_kernels.registry import OPERATORS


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
        monkeypatch.setattr(operator, "cache", PlanCache(operator.signature, operator.plan_afresh))
    return counts
