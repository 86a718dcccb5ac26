"""The limits on what a request and a reply may hold, whatever the transport."""

import math
from collections.abc import Mapping

from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output
from lodserve_proto.dtypes import TEXT

# These are the counters, in the order of gRPC's field counter. Each has the name of its limit, and
# the error text for a request that exceeds it.
COUNTERS = {
    "header": ("max_header_size", "the request's names, shapes and attributes take too many bytes"),
    "inputs": ("max_tensors", "the request has too many input tensors"),
    "outputs": ("max_tensors", "the request asks for too many outputs"),
    "raw_input_contents": ("max_tensors", "raw_input_contents has too many entries"),
    "shape": ("max_rank", "a tensor has too many dimensions"),
    "lod": ("max_lod_depth", "a tensor has too many LoD levels"),
    "values": ("max_values", "the request's LoD offsets and value lists hold too many values"),
    "strings": ("max_strings", "the request holds too many strings"),
}


class PackedItemCounter:
    """Limits the strings and LoD offsets packed in raw data, which its framing does not show."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._strings = self._offsets = 0

    def add_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > self._limits.max_strings:
            raise self._limits.refusal(*COUNTERS["strings"])

    def add_offsets(self, count: int) -> None:
        self._offsets += count
        if self._offsets > self._limits.max_values:
            raise self._limits.refusal(*COUNTERS["values"])


def screen_reply(outputs: Mapping[str, Output], limits: Limits, *, as_lists: bool = False) -> None:
    """Raises an error if the reply would hold too many values or strings."""
    values = strings = 0
    for output in outputs.values():
        for level in output.lod:
            values += len(level)
        if output.dtype in TEXT:
            strings += math.prod(output.shape)
        elif as_lists:
            values += math.prod(output.shape)
    if values > limits.max_values:
        problem = f"the reply's LoD offsets and value lists would hold {values} values"
        raise limits.refusal("max_values", problem)
    if strings > limits.max_strings:
        raise limits.refusal("max_strings", f"the reply would hold {strings} strings")
