"""A checked request, ready to run: the buffers it needs and the work that fills them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.signature import Signature
from lodserve_proto.attributes import Attribute
from lodserve_proto.dtypes import NUMPY_DTYPES, Array, dtype_name
from lodserve_proto.errors import TooLargeError
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_proto.wording import byte_size


@dataclass(slots=True)
class Output:
    """A buffer that is not allocated yet."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    lod: Lod = ()

    @classmethod
    def of(cls, tensor: Tensor) -> "Output":
        return cls(tensor.data.shape, dtype_name(tensor.data), tensor.lod)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * NUMPY_DTYPES[self.dtype].itemsize

    def allocate(self) -> Array:
        return np.empty(self.shape, NUMPY_DTYPES[self.dtype])


@dataclass(slots=True)
class Plan:
    """`work`, a kernel's name or a callable, gets one buffer per output and then `args`.

    Without `finish`, the buffers are the results, and may lie inside the reply itself. Where
    sizes depend on the data, `outputs` holds upper bounds and `finish` cuts the buffers down.
    """

    outputs: dict[str, Output]
    work: str | Callable[..., object]
    args: tuple[object, ...]
    finish: Callable[..., dict[str, Tensor]] | None = None

    def check_size(self, limit: int) -> None:
        total = 0
        for name, output in self.outputs.items():
            size = output.nbytes
            total += size
            # NumPy refuses even an empty array if its other dimensions overflow.
            if total > limit or (size == 0 and math.prod(filter(None, output.shape)) >= 1 << 59):
                raise TooLargeError(
                    f"output {name} of shape {list(output.shape)} takes the result past "
                    f"the output limit of {byte_size(limit)}"
                )

    def results(self, buffers: Sequence[Array]) -> dict[str, Tensor]:
        if self.finish is not None:
            return self.finish(*buffers)
        results: dict[str, Tensor] = {}
        for name, output in self.outputs.items():
            results[name] = trusted_tensor(buffers[len(results)], output.lod)
        return results

    def run_here(self) -> dict[str, Tensor]:
        """Runs on the calling thread. If that is a worker, idle ones help with a large kernel."""
        buffers = (*map(Output.allocate, self.outputs.values()),)
        if isinstance(self.work, str):
            isa.call_kernel(self.work, buffers + self.args)
        else:
            self.work(*buffers, *self.args)
        return self.results(buffers)


class Target(Protocol):
    """Anything that a request can name."""

    @property
    def kind(self) -> str: ...

    @property
    def signature(self) -> Signature: ...

    def plan(self, inputs: Tensors, attrs: dict[str, Attribute]) -> Plan:
        """Checks a request. It allocates nothing large and computes nothing."""
