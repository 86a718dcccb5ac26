"""lodserve's operators, in process.

import lodserve_kernels

out = lodserve_kernels.run("softmax", {"X": [[1.0, 2.0, 3.0]]})
out["Out"].data
"""

from collections import Counter
from collections.abc import Mapping

from lodserve_kernels.registry import find_operator
from lodserve_kernels.reuse import LastCall, is_time_to_learn
from lodserve_proto.attributes import as_attributes
from lodserve_proto.errors import LodserveError
from lodserve_proto.tensor import Input, Tensor, as_tensors

__all__ = ["Tensor", "run"]

_last_calls: dict[str, LastCall | None] = {}
_misses: Counter[str] = Counter()


def run(
    name: str, inputs: Mapping[str, Input], attrs: Mapping[str, object] | None = None
) -> dict[str, Tensor]:
    """Runs an operator on the calling thread, without the GIL, as `Client.run` would remotely."""
    last = _last_calls.get(name) if type(name) is str else None
    if last and (results := last.run(inputs, attrs)):
        return results
    operator = find_operator(name)
    try:
        tensors = as_tensors(inputs)
        plan = operator.plan(tensors, as_attributes(attrs))
        _misses[name] += 1
        if is_time_to_learn(_misses[name]):
            _last_calls[name] = LastCall.of(operator.signature, tensors, attrs, plan)
        return plan.run_here()
    except LodserveError as error:
        raise error.within(operator.signature.name) from None
