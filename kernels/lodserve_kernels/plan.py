"""A checked request, ready to run: the buffers it needs and the work that fills them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lodserve_kernels import compiled
from lodserve_kernels.limits import UNLIMITED, Limits
from lodserve_proto.dtypes import NUMPY_DTYPES, TEXT_DTYPES, Array, dtype_name
from lodserve_proto.errors import TooLargeError
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_proto.wording import byte_size

# Known by its identity, so that no caller's int can pass for it. As it is, it allows anything.
WORK_LIMIT = np.int64(UNLIMITED)

_ITEM_BYTES = {name: dtype.itemsize for name, dtype in (NUMPY_DTYPES | TEXT_DTYPES).items()}


@dataclass(slots=True, init=False)
class Output:
    """A buffer that is not allocated yet. `nbytes` is what it counts against the limits."""

    shape: tuple[int, ...]
    dtype: str
    lod: Lod
    size: int
    nbytes: int

    def __init__(self, shape: tuple[int, ...], dtype: str = "float32", lod: Lod = ()) -> None:
        self.shape = shape
        self.dtype = dtype
        self.lod = lod
        self.size = size = math.prod(shape)
        self.nbytes = size * _ITEM_BYTES[dtype]

    @classmethod
    def of(cls, tensor: Tensor) -> "Output":
        return cls(tensor.data.shape, dtype_name(tensor.data), tensor.lod)

    def allocate(self) -> Array:
        return np.empty(self.shape, NUMPY_DTYPES[self.dtype])


@dataclass(slots=True)
class Plan:
    """`work`, a kernel's name or a callable, gets one buffer per output and then `args`.

    Without `finish`, the buffers are the results, and may lie inside the reply itself. Where
    sizes depend on the data, `outputs` holds upper bounds and `finish` cuts the buffers down.
    Such a plan is cached only with `finish_is_reusable`, which promises that `finish` holds no
    input's data and no state.

    Each element that is read or written is a step of work, and `steps` adds to those. Where work
    depends on the data, end `args` with WORK_LIMIT, and count in the kernel (see work.h).
    `scratch` is the bytes that the kernel allocates, where they can dwarf its inputs and outputs.
    """

    outputs: dict[str, Output]
    work: str | Callable[..., object]
    args: tuple[object, ...]
    finish: Callable[..., dict[str, Tensor]] | None = None
    steps: int = 0
    scratch: int = 0
    finish_is_reusable: bool = False

    def hold_to(self, limits: Limits, elements_read: int = 0) -> None:
        """Refuses a plan that is past the limits, and tells a metered kernel what it may spend."""
        total, steps = 0, self.steps + elements_read
        for name, output in self.outputs.items():
            total += output.nbytes
            steps += output.size
            # NumPy refuses even an empty array if its other dimensions overflow.
            if total > limits.max_output_size or (
                output.size == 0 and math.prod(filter(None, output.shape)) >= 1 << 59
            ):
                raise TooLargeError(
                    f"output {name} of shape {list(output.shape)} takes the result past "
                    f"{limits.output_limit()}"
                )
        if total + self.scratch > limits.max_output_size:
            raise TooLargeError(
                f"{byte_size(self.scratch)} of scratch memory and {byte_size(total)} of outputs "
                f"are past {limits.output_limit()}"
            )
        if steps > limits.max_work:
            raise limits.refusal("max_work", f"the call takes {steps} steps of work")
        if self.args and self.args[-1] is WORK_LIMIT:
            self.args = (*self.args[:-1], limits.max_work)

    def results(self, buffers: Sequence[Array]) -> dict[str, Tensor]:
        if self.finish is not None:
            return self.finish(*buffers)
        results: dict[str, Tensor] = {}
        for name, output in self.outputs.items():
            results[name] = trusted_tensor(buffers[len(results)], output.lod)
        return results

    def run_here(self) -> dict[str, Tensor]:
        """Runs on the calling thread. If that is a worker, idle ones help with a large kernel."""
        if isinstance(self.work, str):
            return compiled.run_kernel(self, (), ())
        buffers = [output.allocate() for output in self.outputs.values()]
        self.work(*buffers, *self.args)
        return self.results(buffers)
