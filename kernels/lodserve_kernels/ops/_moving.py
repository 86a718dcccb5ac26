"""What the operators that only move data share. Their kernels see bytes, and no dtype."""

import math
import sys
from dataclasses import replace

import numpy as np

from lodserve_kernels.plan import Output, Plan
from lodserve_proto.dtypes import NUMERIC, TEXT, TEXT_DTYPES, Array, dtype_name
from lodserve_proto.tensor import Tensor

ANY_DTYPE = (*NUMERIC, *TEXT)


def row_bytes(array: Array, leading: int = 1) -> int:
    return math.prod(array.shape[leading:]) * array.itemsize


def copying(x: Array, out: Output) -> Plan:
    """Plans `Out` as the bytes of `x`."""
    return moving(Plan({"Out": out}, "crop", (x, [x.size], [0], [x.size], x.itemsize)))


def moving(plan: Plan, *, repeats: bool = False) -> Plan:
    """Lets a plan whose first output is moved from its arguments take bytes and strings too.

    The kernel then moves the items' numbers, which are as wide as an object array's pointers.
    `repeats` says that an item may appear more than once in the output.
    """
    name, out = next(iter(plan.outputs.items()))
    if out.dtype not in TEXT:
        return plan
    items: list[object] = []

    def numbered(arg: object) -> object:
        if isinstance(arg, list):
            return [numbered(part) for part in arg]
        if not isinstance(arg, np.ndarray) or dtype_name(arg) not in TEXT:
            return arg
        items.extend(arg.flat)
        return np.arange(len(items) - arg.size, len(items), dtype=np.int64)

    def finish(numbers: Array, *others: Array) -> dict[str, Tensor]:
        gathered = np.array(items, TEXT_DTYPES[out.dtype])[numbers.reshape(-1)]
        return plan.results([gathered.reshape(numbers.shape), *others])

    args = tuple(map(numbered, plan.args))
    sizes = list(map(sys.getsizeof, items))
    most = out.size * max(sizes, default=0)
    numbers = Output(out.shape, "int64")
    # The text that the numbers will stand for counts against the output limit.
    numbers.nbytes += most if repeats else min(most, sum(sizes))
    outputs = plan.outputs | {name: numbers}
    return replace(plan, outputs=outputs, args=args, finish=finish, finish_is_reusable=False)
