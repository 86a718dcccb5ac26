"""A plan without its inputs' data, which can be bound to the data of another call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lodserve_kernels import compiled
from lodserve_kernels.plan import Plan
from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor


class Template:
    """`plan.args` has None wherever a call's data belongs.

    A call's arrays are numbered in the order of its inputs. `gaps` pairs the index of an argument
    with the number of its array, and `list_gaps` does so for an argument that is a list of arrays.
    """

    __slots__ = ("gaps", "list_gaps", "plan")

    def __init__(
        self, plan: Plan, gaps: list[tuple[int, int]], list_gaps: list[tuple[int, list[int]]]
    ) -> None:
        self.plan = plan
        self.gaps = tuple(gaps)
        self.list_gaps = list_gaps

    @classmethod
    def of(cls, plan: Plan, varying: dict[int, Array]) -> "Template | None":
        """Takes the `varying` arrays out of a plan. None if the rest could still refer to them."""
        if not isinstance(plan.work, str) or (plan.finish and not plan.finish_is_reusable):
            return None
        numbers = {id(array): number for number, array in varying.items()}
        args, gaps, list_gaps = list(plan.args), [], []
        for index, arg in enumerate(plan.args):
            if id(arg) in numbers:
                gaps.append((index, numbers[id(arg)]))
                args[index] = None
            elif isinstance(arg, list) and arg and all(id(item) in numbers for item in arg):
                list_gaps.append((index, [numbers[id(item)] for item in arg]))
                args[index] = None
        kept = list(_arrays_in([args, [output.lod for output in plan.outputs.values()]]))
        # A view may show an input, and would then go stale and keep its request alive.
        if any(array.base is not None for array in kept):
            return None
        for array in kept:
            array.setflags(write=False)  # Later calls and their results share these arrays.
        return cls(replace(plan, args=tuple(args)), gaps, list_gaps)

    def bind(self, arrays: Sequence[Array]) -> "BoundPlan":
        plan = self.plan
        args = [*plan.args]
        for index, number in self.gaps:
            args[index] = arrays[number]
        for index, numbers in self.list_gaps:
            args[index] = [*map(arrays.__getitem__, numbers)]
        bound = BoundPlan(plan.outputs, plan.work, (*args,), plan.finish, plan.steps, plan.scratch)
        bound.template = self
        return bound

    def run(self, arrays: Sequence[Array]) -> dict[str, Tensor]:
        """Does what `bind(arrays).run_here()` does, which takes longer than a tiny kernel."""
        if self.list_gaps:
            return self.bind(arrays).run_here()
        return compiled.run_kernel(self.plan, self.gaps, arrays)


@dataclass(slots=True)
class BoundPlan(Plan):
    """A plan that came from a template."""

    template: Template = field(init=False)


def _arrays_in(value: object) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays_in(item)
