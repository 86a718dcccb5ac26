"""Skips decoding and checking for a request that differs from an earlier one only in its data.

A camera sends the same names, shapes and attributes with every frame, and working through them
again takes many times longer than a small kernel does. If every byte outside the inputs' data is
the same, then so are the plan and the reply's layout.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lodserve_kernels.plan import Target
from lodserve_proto.tensor import Tensor
from lodserve_server.catalog import Catalog
from lodserve_server.exchange import Exchange
from lodserve_server.preparation import Preparation
from lodserve_server.reply import Layout, Reply

_MOST_SIZES = 64
_MOST_KEPT_BYTES = 16 * 1024

_Key = tuple[type, int]


@dataclass(frozen=True, slots=True)
class Repeat:
    target: Target
    work: str | Callable[..., object]
    unchanged: list[tuple[bytes, int]]  # With their positions in the request.
    layout: Layout
    args: list[object]
    outputs: list[tuple[int, slice]]  # The arguments that lie in the reply.
    inputs: list[tuple[int, slice]]  # The arguments that lie in the request.

    def bind(self, exchange: Exchange) -> tuple[object, ...]:
        """Gives the exchange its reply, and returns the kernel's arguments."""
        reply = exchange.reply = Reply(self.layout)
        request = memoryview(exchange.message)
        args = self.args.copy()
        for index, span in self.outputs:
            args[index] = reply.view[span]
        for index, span in self.inputs:
            args[index] = request[span]
        return tuple(args)


class Repeats:
    """Keeps one Repeat for each transport and size of message."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: dict[_Key, Repeat | None] = {}
        self._misses: Counter[_Key] = Counter()

    def find(self, exchange: Exchange) -> Repeat | None:
        message = exchange.message
        repeat = self._known.get((type(exchange), len(message)))
        if repeat is None or repeat.target.signature.name in self._catalog.hidden:
            return None
        for piece, position in repeat.unchanged:
            if not message.startswith(piece, position):
                return None
        return repeat

    def learn(self, call: Preparation) -> None:
        """Takes note of a successful call."""
        exchange = call.exchange
        if not call.fills_reply:
            return
        key = (type(exchange), len(exchange.message))
        if key not in self._misses and len(self._misses) == _MOST_SIZES:
            self._misses.clear()
            self._known.clear()
        misses = self._misses[key] = self._misses[key] + 1
        # After 2, 4, 8... misses, so that calls which never repeat pay almost nothing.
        if misses > 1 and misses.bit_count() == 1:
            self._known[key] = _repeat_of(call)


def _repeat_of(call: Preparation) -> Repeat | None:
    exchange, target, plan = call.exchange, call.target, call.plan
    args: list[object] = [*plan.outputs, *plan.args]
    varying = []
    for name, span in exchange.raw_inputs().items():
        tensor = call.inputs.get(name)
        if isinstance(tensor, Tensor) and not target.signature.inputs[name].steers_plan:
            # A converted input is not among the arguments, so its bytes must stay unchanged.
            varying += [(index, span) for index, arg in enumerate(args) if arg is tensor.data]
    for index, _ in varying:
        args[index] = None

    message, layout = exchange.message, exchange.reply.layout
    spans = sorted({(span.start, span.stop) for _, span in varying})
    bounds = [0, *(bound for span in spans for bound in span), len(message)]
    between = list(zip(bounds[::2], bounds[1::2], strict=True))
    kept = sum(end - start for start, end in between) + sum(len(piece) for _, piece in layout.fixed)
    if not varying or kept > _MOST_KEPT_BYTES or not all(map(_is_self_contained, args)):
        return None
    return Repeat(
        target,
        plan.work,
        [(message[start:end], start) for start, end in between if start < end],
        layout,
        args,
        [(index, layout.gaps[name][0]) for index, name in enumerate(plan.outputs)],
        varying,
    )


def _is_self_contained(arg: object) -> bool:
    """A view of an input would go stale, and a large array would be kept alive."""
    if isinstance(arg, np.ndarray):
        return arg.base is None and arg.nbytes <= _MOST_KEPT_BYTES
    return not isinstance(arg, list | tuple) or all(map(_is_self_contained, arg))
