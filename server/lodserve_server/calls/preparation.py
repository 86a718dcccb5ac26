"""From a request to a job: decode, check, and find room for the outputs."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import TypeVar

import numpy as np

from lodserve_kernels.limits import Limits
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.calls.catalog import Target
from lodserve_server.calls.exchange import Exchange

_Value = TypeVar("_Value")


class Preparation:
    """A request that has been decoded and planned, with the buffers that its work will fill."""

    def __init__(self, target: Target, exchange: Exchange, limits: Limits) -> None:
        self.target = target
        self.exchange = exchange
        exchange.version, exchange.step_seconds = target.version, {}
        self.inputs, attrs, self._wanted = exchange.decode()
        target.signature.check_outputs(self._wanted)
        plan = self.plan = target.plan(self.inputs, attrs, limits)
        self.checked_at = perf_counter()

        reserved = {} if plan.finish else exchange.reserve(_select(plan.outputs, self._wanted))
        self._reply_is_laid_out = bool(reserved)
        self.fills_reply = 0 < len(reserved) == len(plan.outputs)
        self._buffers = [
            reserved[name] if name in reserved else output.allocate()
            for name, output in plan.outputs.items()
        ]
        self.args = (*self._buffers, *plan.args)

    def nbytes(self) -> int:
        """What the call holds. Inputs from value lists or shared memory outweigh their message."""
        inputs = texts = 0
        for given in self.inputs.values():
            for tensor in given if isinstance(given, list) else (given,):
                inputs += tensor.data.nbytes
                if tensor.data.dtype == object:  # Strings and files are copied out of the message.
                    texts += sum(map(len, tensor.data.flat))
                for level in tensor.lod:
                    inputs += level.nbytes
        for arg in self.plan.args:
            if isinstance(arg, np.ndarray) and arg.flags.owndata:  # Converted to another dtype.
                inputs += arg.nbytes
        outputs = sum([buffer.nbytes for buffer in self._buffers])
        return max(inputs, len(self.exchange.message)) + texts + outputs + self.plan.scratch

    def encode(self) -> None:
        """Writes the outputs into the reply once the work is done, unless they lie there."""
        if not self._reply_is_laid_out:
            self.exchange.encode(_select(self.plan.results(self._buffers), self._wanted))


def _select(outputs: Mapping[str, _Value], wanted: Sequence[str]) -> Mapping[str, _Value]:
    for name in wanted:
        if name not in outputs:
            raise InvalidArgumentError(f"this call does not give the output {name}")
    return {name: outputs[name] for name in wanted} if wanted else outputs
