"""Skips decoding for a request that differs from an earlier one only in its data.

If every byte outside the inputs' data is the same, then so are the plan and the reply's layout.
A Repeat binds the plan cache's template straight to spans of the request and of the reply.

The plan cache alone still needs the request decoded and the reply laid out. For a 4 KB softmax, in
process on x86, that path takes 20 µs of CPU time (28 in the Open Inference Protocol) and this one
takes 2. The difference is 7 to 10% of a whole served call.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from lodserve_kernels.template import BoundPlan
from lodserve_server.calls.catalog import Catalog, Target
from lodserve_server.calls.exchange import Exchange
from lodserve_server.calls.preparation import Preparation
from lodserve_server.calls.reply import Layout, Reply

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
        # Learning costs as much as a call, so requests that never repeat should seldom pay for it.
        if misses == 2 or misses % 16 == 0:
            self._known[key] = _repeat_of(call)


def _repeat_of(call: Preparation) -> Repeat | None:
    exchange, target, plan = call.exchange, call.target, call.plan
    if not isinstance(plan, BoundPlan):
        return None
    template = plan.template
    if template.list_gaps or any(isinstance(given, list) for given in call.inputs.values()):
        return None
    names, raw = list(call.inputs), exchange.raw_inputs()
    if not raw or any(names[number] not in raw for _, number in template.gaps):
        return None
    # The kernel takes its outputs first.
    args = [*[None] * len(plan.outputs), *template.plan.args]
    varying = [(len(plan.outputs) + index, raw[names[number]]) for index, number in template.gaps]

    message, layout = exchange.message, exchange.reply.layout
    spans = sorted({(span.start, span.stop) for _, span in varying})
    bounds = [0, *(bound for span in spans for bound in span), len(message)]
    between = list(zip(bounds[::2], bounds[1::2], strict=True))
    kept = sum(end - start for start, end in between) + sum(len(piece) for _, piece in layout.fixed)
    if kept > _MOST_KEPT_BYTES:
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
