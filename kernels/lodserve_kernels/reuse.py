"""Reuses a plan for inputs that differ from an earlier call's only in their values.

A camera gives the same shapes and attributes with every frame, and checking them again takes
longer than a small kernel does.
"""

import marshal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Signature
from lodserve_proto.attributes import as_attributes
from lodserve_proto.dtypes import NUMPY_DTYPES
from lodserve_proto.lod import Lod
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
    return None if plan.finish else _blanked_args(signature, inputs, plan)


def _blanked_args(
    signature: Signature, inputs: Tensors, plan: Plan
) -> tuple[list[object], list[tuple[int, str]]] | None:
    if not isinstance(plan.work, str):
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


def _reads_only_buffers(finish: object) -> bool:
    if isinstance(finish, partial):
        bound = (*finish.args, *finish.keywords.values())
        return all(isinstance(arg, str | int) for arg in bound) and _reads_only_buffers(finish.func)
    return isinstance(finish, FunctionType) and not (finish.__closure__ or finish.__defaults__)


@dataclass(frozen=True, slots=True)
class LastCall:
    """An in-process call, ready to run again."""

    kernel: str
    attrs: bytes
    input_count: int
    args: list[object]
    inputs: list[tuple[int, str, tuple[int, ...], object, Lod]]
    outputs: list[tuple[int, str, tuple[int, ...], Any, Lod]]
    finish: Callable[..., dict[str, Tensor]] | None

    @classmethod
    def of(cls, signature: Signature, inputs: Tensors, attrs: Any, plan: Plan) -> "LastCall | None":
        if plan.finish and not _reads_only_buffers(plan.finish):
            return None
        reusable = _blanked_args(signature, inputs, plan)
        if not reusable:
            return None
        args, blanks = reusable
        tensors = {name: tensor for name, tensor in inputs.items() if isinstance(tensor, Tensor)}
        if not inputs.keys() == tensors.keys() == {name for _, name in blanks}:
            return None
        lods = [tensor.lod for tensor in tensors.values()]
        lods += [output.lod for output in plan.outputs.values()]
        if not _is_self_contained(lods):
            return None
        return cls(
            str(plan.work),
            _exactly(None if attrs is None else as_attributes(attrs)),
            len(inputs),
            args,
            [
                (index, name, tensors[name].data.shape, tensors[name].data.dtype, tensors[name].lod)
                for index, name in blanks
            ],
            [
                (index, name, output.shape, NUMPY_DTYPES[output.dtype], output.lod)
                for index, (name, output) in enumerate(plan.outputs.items())
            ],
            plan.finish,
        )

    def run(self, inputs: Mapping[str, Any], attrs: object) -> dict[str, Tensor] | None:
        """None if the call differs in more than its values."""
        if type(inputs) is not dict or len(inputs) != self.input_count:
            return None
        args = self.args.copy()
        for index, name, shape, dtype, lod in self.inputs:
            array = inputs.get(name)
            if type(array) is Tensor:
                if array.lod is not lod and _as_bytes(array.lod) != _as_bytes(lod):
                    return None
                array = array.data
            elif lod or type(array) is not np.ndarray:
                return None
            if array.shape != shape or array.dtype is not dtype or not array.flags.c_contiguous:
                return None
            args[index] = array
        if _exactly(attrs) != self.attrs:
            return None
        results = {}
        for index, name, shape, dtype, lod in self.outputs:
            buffer = args[index] = np.empty(shape, dtype)
            if not self.finish:
                results[name] = trusted_tensor(buffer, lod)
        isa.call_kernel(self.kernel, tuple(args))
        return self.finish(*args[: len(self.outputs)]) if self.finish else results


def _as_bytes(lod: Lod) -> list[bytes]:
    return [*map(np.ndarray.tobytes, lod)]


def _exactly(attrs: Any) -> bytes:
    """Unlike ==, this tells 1 from 1.0 and True. Version 2 writes no shared references."""
    try:
        return marshal.dumps(attrs, 2)
    except ValueError:
        return b""
