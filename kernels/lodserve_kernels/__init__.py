"""lodserve's operators, in process.

import lodserve_kernels

out = lodserve_kernels.run("softmax", {"X": [[1.0, 2.0, 3.0]]})
out["Out"].data
"""

from collections.abc import Mapping

from lodserve_kernels.registry import find_operator
from lodserve_proto.attributes import as_attributes
from lodserve_proto.errors import LodserveError
from lodserve_proto.tensor import Input, Tensor, as_tensors

__all__ = ["Tensor", "run"]

_MAX_OUTPUT_BYTES = 1 << 30


def run(
    name: str, inputs: Mapping[str, Input], attrs: Mapping[str, object] | None = None
) -> dict[str, Tensor]:
    """Runs an operator on the calling thread, without the GIL, as `Client.run` would remotely."""
    operator = find_operator(name)
    try:
        plan = operator.plan(as_tensors(inputs), as_attributes(attrs))
        plan.check_size(_MAX_OUTPUT_BYTES)
        return plan.run_here()
    except LodserveError as error:
        raise error.within(operator.signature.name) from None
