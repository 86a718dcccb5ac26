"""lodserve's operators, in process.

import lodserve_kernels

out = lodserve_kernels.run("softmax", {"X": [[1.0, 2.0, 3.0]]})
out["Out"].data
"""

from collections.abc import Mapping

from lodserve_kernels.limits import IN_PROCESS
from lodserve_kernels.registry import find_operator
from lodserve_proto.errors import LodserveError
from lodserve_proto.tensor import Input, Tensor

__all__ = ["Tensor", "run"]


def run(
    name: str, inputs: Mapping[str, Input], attrs: Mapping[str, object] | None = None
) -> dict[str, Tensor]:
    """Runs an operator on the calling thread, without the GIL, as `Client.run` would remotely."""
    operator = find_operator(name)
    try:
        return operator.cache.run(inputs, attrs, IN_PROCESS)
    except LodserveError as error:
        raise error.within(operator.signature.name) from None
