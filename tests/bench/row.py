"""One row of the kernel table: the check that all sides agree, and their interleaved timing."""

import gc
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

import numpy as np

import lodserve_kernels
from bench.peers import Peer

OURS = "lodserve"
COPY = "copy"

# Short calls are timed in batches of this length, so that the clock's own cost vanishes.
BATCH_SECONDS = 0.0005
# Megabytes take a dozen calls to settle in the caches after another side's turn.
TURN_SECONDS = 0.025


class Disagreement(Exception):
    pass


@dataclass
class Row:
    """`copy` adds a plain copy of the first output's bytes. `tidy` is applied to our outputs.

    With a `chain`, the row times `chain(**inputs)`, which runs several operators and returns a dict
    of tensors. `op` then only names the row.
    """

    op: str
    work: str
    inputs: dict
    attrs: dict = field(default_factory=dict)
    _: KW_ONLY
    peers: Sequence[Peer] = ()
    data: str = "seeded"
    copy: bool = False
    rtol: float = 1e-4
    atol: float = 1e-6
    tidy: Callable | None = None
    chain: Callable | None = None

    @property
    def name(self):
        return f"{self.op}, {self.work}"

    def ours(self):
        if self.chain:
            return partial(self.chain, **self.inputs)
        return partial(lodserve_kernels.run, self.op, self.inputs, self.attrs)

    def checked_sides(self):
        """A column and a call for each side. Raises Disagreement if one gives another answer."""
        ours = self.ours()
        outputs = [tensor.data for tensor in ours().values()]
        sides = [(OURS, ours)]
        for peer in self.peers:
            if peer.installed:
                call, read = peer.prepare(self.inputs)
                self._compare(peer.column, tidied(read(call()), peer.tidy), outputs)
                sides.append((peer.column, call))
        if self.copy:
            sides.append((COPY, partial(np.copyto, np.empty_like(outputs[0]), outputs[0])))
        return sides

    def _compare(self, column, theirs, outputs):
        ours = tidied(outputs, self.tidy)
        if not 0 < len(theirs) <= len(ours):
            raise Disagreement(f"{column} gives {len(theirs)} outputs, we give {len(ours)}")
        for index, (got, want) in enumerate(zip(theirs, ours, strict=False)):
            where = f"output {index} of {column}"
            if got.shape != want.shape:
                raise Disagreement(f"{where} has shape {got.shape}, ours has {want.shape}")
            rtol, atol = (self.rtol, self.atol) if want.dtype.kind == "f" else (0, 0)
            wrong = ~np.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)
            if wrong.any():
                raise Disagreement(
                    f"{where} differs from ours in {wrong.sum()} of {wrong.size} values, "
                    f"first {got[wrong][0]} against {want[wrong][0]}"
                )


def tidied(answer, tidy):
    arrays = [np.asarray(a) for a in (answer if isinstance(answer, list | tuple) else [answer])]
    return tidied(tidy(*arrays), None) if tidy else arrays


def best_times(sides, rounds):
    """Microseconds a call by column. Sides take turns, so that a busy spell slows them all.

    The order changes each round: a side gains from following one that reads the same memory.
    """
    turns = [(name, call, math.ceil(BATCH_SECONDS / _seconds(call, 1))) for name, call in sides]
    best = {column: math.inf for column, _ in sides}
    shuffle = random.Random(0).shuffle
    gc.disable()
    try:
        for _ in range(rounds):
            shuffle(turns)
            for column, call, batch in turns:
                end = time.perf_counter() + TURN_SECONDS
                while time.perf_counter() < end:
                    best[column] = min(best[column], _seconds(call, batch) * 1e6)
    finally:
        gc.enable()
    return best


def _seconds(call, count):
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count
