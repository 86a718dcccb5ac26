"""Reuses a plan for inputs that differ from an earlier call's only in their values.

A camera gives the same shapes and attributes with every frame, and checking them again takes
longer than a small kernel does.
"""

import marshal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Signature
from lodserve_proto.attributes import as_attributes
from lodserve_proto.dtypes import NUMPY_DTYPES
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor

MOST_KEPT_BYTES = 16 * 1024


def is_time_to_learn(misses: int) -> bool:
    """Learning costs as much as a call, so calls that never repeat should seldom pay for it."""
    return misses == 2 or misses % 16 == 0


def reusable_args(
    signature: Signature, inputs: Tensors, plan: Plan
) -> tuple[list[object], list[tuple[int, str]]] | None:
    """The kernel's arguments, blank for the outputs and for each listed (index, input).

    An input that steers the plan, or was converted, is not listed: it must stay as it is.
    """
    if plan.finish or not isinstance(plan.work, str):
        return None
    args: list[object] = [*[None] * len(plan.outputs), *plan.args]
    blanks = []
    for name, tensor in inputs.items():
        if isinstance(tensor, Tensor) and not signature.inputs[name].steers_plan:
            blanks += [(index, name) for index, arg in enumerate(args) if arg is tensor.data]
    for index, _ in blanks:
        args[index] = None
    # One array in two slots would leave it open which argument is which.
    is_clear = 0 < len(blanks) == len(dict(blanks))
    return (args, blanks) if is_clear and _is_self_contained(args) else None


def _is_self_contained(arg: object) -> bool:
    """A view of an input would go stale, and a large array would be kept alive."""
    if isinstance(arg, np.ndarray):
        return arg.base is None and arg.nbytes <= MOST_KEPT_BYTES
    return not isinstance(arg, list | tuple) or all(map(_is_self_contained, arg))


@dataclass(frozen=True, slots=True)
class LastCall:
    """An in-process call on plain arrays, ready to run again."""

    kernel: str
    attrs: bytes
    input_count: int
    args: list[object]
    inputs: list[tuple[int, str, tuple[int, ...], object]]
    outputs: list[tuple[int, str, tuple[int, ...], Any]]

    @classmethod
    def of(cls, signature: Signature, inputs: Tensors, attrs: Any, plan: Plan) -> "LastCall | None":
        reusable = reusable_args(signature, inputs, plan)
        arrays = {name: t.data for name, t in inputs.items() if isinstance(t, Tensor) and not t.lod}
        if not reusable or any(output.lod for output in plan.outputs.values()):
            return None
        args, blanks = reusable
        if not inputs.keys() == arrays.keys() == {name for _, name in blanks}:
            return None
        return cls(
            str(plan.work),
            _exactly(None if attrs is None else as_attributes(attrs)),
            len(inputs),
            args,
            [(index, name, arrays[name].shape, arrays[name].dtype) for index, name in blanks],
            [
                (index, name, output.shape, NUMPY_DTYPES[output.dtype])
                for index, (name, output) in enumerate(plan.outputs.items())
            ],
        )

    def run(self, inputs: Mapping[str, Any], attrs: object) -> dict[str, Tensor] | None:
        """None if the call differs in more than its values."""
        if type(inputs) is not dict or len(inputs) != self.input_count:
            return None
        args = self.args.copy()
        for index, name, shape, dtype in self.inputs:
            array = args[index] = inputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype is not dtype:
                return None
            if not array.flags.c_contiguous:
                return None
        if _exactly(attrs) != self.attrs:
            return None
        results = {}
        for index, name, shape, dtype in self.outputs:
            buffer = args[index] = np.empty(shape, dtype)
            results[name] = trusted_tensor(buffer)
        isa.call_kernel(self.kernel, tuple(args))
        return results


def _exactly(attrs: Any) -> bytes:
    """Unlike ==, this tells 1 from 1.0 and True. Version 2 writes no shared references."""
    try:
        return marshal.dumps(attrs, 2)
    except ValueError:
        return b""
