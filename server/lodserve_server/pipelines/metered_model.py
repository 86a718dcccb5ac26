"""A model whose runs reserve their working memory, which it learns from its first run."""

import itertools
import math
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import thread_time

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import CancelledError
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.arena import KEPT_BYTES
from lodserve_server.runtimes.model import Model

# Probes grow until one takes this much memory or time.
_ENOUGH_BYTES, _MOST_SECONDS = 24 << 20, 1.0
_ENOUGH_INPUT_BYTES = 4 << 20
_MOST_ROWS = 1 << 14  # Results that are Python objects, as a ZipMap's, escape the measurement.
_SMALL_BYTES = 1 << 20
_MARGIN = 1.15
# A steeper growth than this power of an item's size is taken to be quadratic, as in attention.
_MOST_LINEAR_POWER = 1.35
# Below this power, most of the memory does not depend on the size.
_LEAST_LINEAR_POWER = 0.6
# Results can keep a whole block of the runtime's arena, so those of a larger run are copied out.
_LARGE_RUN_BYTES = 32 << 20
# Parts are spread only if the longest takes at most this many times a core's even share.
_MOST_IMBALANCE = 1.25


@dataclass(frozen=True)
class _Cost:
    """The memory of a run is proportional to its items, and grows with their size or its square."""

    bytes_per_element: float
    measured_elements: int
    is_quadratic: bool = False
    constant: float = 0.0  # Of a model that resizes its input, or unpacks weights in each run.

    def of_item(self, elements: float) -> float:
        beyond = max(elements / self.measured_elements, 1) if self.is_quadratic else 1
        return (self.constant + elements * self.bytes_per_element * beyond) * _MARGIN


_have_run: "weakref.WeakSet[MeteredModel]" = weakref.WeakSet()
_have_run_lock = threading.Lock()


def release_idle_memory() -> None:
    """Frees the blocks that the last results of each model were keeping in its arena."""
    with _have_run_lock:
        models = list(_have_run)
        _have_run.clear()
    for model in models:
        model.release_memory()


class MeteredModel:
    def __init__(self, model: Model, for_parts: Model | None = None, cores: int = 1) -> None:
        """`for_parts` is a copy on one thread, of which `cores` runs may go side by side."""
        self.inputs, self.outputs = model.inputs, model.outputs
        self.cores = cores if for_parts else 1
        self._model = model
        self._for_parts = for_parts or model
        self._cost: _Cost | None = None
        self._example: Mapping[str, Array] = {}

    def items_that_fit(self, elements: int, run: Run) -> int:
        """The most items for one run, at least 1. An item has `elements` in all its inputs."""
        if self._cost is None or not elements:
            return sys.maxsize
        return max(int(run.memory.spare / self._cost.of_item(elements)), 1)

    def spreads(self, costs: Sequence[int]) -> bool:
        """Whether these runs end sooner side by side than in turn, each on all the cores."""
        return self.cores > 1 and max(costs) * self.cores <= sum(costs) * _MOST_IMBALANCE

    def run(self, feeds: Mapping[str, Array], run: Run, items: int = 1) -> list[Array]:
        """`feeds` hold this many `items`, padding included. Memory for the results stays taken."""
        items, memory, held = max(items, 1), run.memory, run.memory.held
        if self._cost is None:
            with memory.watching(run.stop, "running the model"):
                results = self._model.run(feeds, run)
            peak, self._example = memory.peak, {name: feeds[name].copy() for name in feeds}
            self._cost = self._learn(feeds, items, _bytes_of(results), run)
            memory.peak = peak  # The probes are no call's need.
            del results
        need = int(items * self._cost.of_item(_elements_of(feeds) / items))
        memory.take(need, f"running the model on {list(next(iter(feeds.values())).shape)}")
        model = self._for_parts if run.is_part else self._model
        try:
            results = model.run(feeds, run)
            if need > _LARGE_RUN_BYTES:
                results = [result.copy() for result in results]
                model.release_memory(feeds)
        except BaseException:
            memory.resize(held, "")
            raise
        memory.resize(held + _bytes_of(results), "keeping the model's results")
        if self not in _have_run:
            with _have_run_lock:
                _have_run.add(self)
        return results

    def release_memory(self) -> None:
        self._model.release_memory(self._example)
        if self.cores > 1:
            self._for_parts.release_memory(self._example)

    def _learn(self, feeds: Mapping[str, Array], items: int, result_bytes: int, run: Run) -> _Cost:
        """Grows the axes that the model leaves open, until a run is large enough to measure."""
        elements = max(_elements_of(feeds), 1)
        # A run too small to measure still holds its inputs and results, and something between.
        least = 2 * max(_bytes_of([*feeds.values()]) + result_bytes, 1) / elements
        for first_axis in (1, 0):  # The batch grows only if the items themselves cannot.
            if len(probes := self._probe(feeds, first_axis, run)) > 1:
                break
        *smaller, (elements, size) = probes
        if size < _SMALL_BYTES:
            return _Cost(least, elements)
        per_element = max((size + KEPT_BYTES) / elements, least)
        if not smaller:
            return _Cost(per_element, elements)
        fewer, less = smaller[-1]
        power = math.log((size + KEPT_BYTES) / (less + KEPT_BYTES), elements / fewer)
        if power < _LEAST_LINEAR_POWER and less >= _ENOUGH_BYTES / 4:
            slope = max((size - less) / (elements - fewer), least)
            return _Cost(slope, elements, constant=(less + KEPT_BYTES) / items)
        per_item = max(elements // items, 1) if first_axis else elements
        return _Cost(per_element, per_item, power > _MOST_LINEAR_POWER)

    def _probe(
        self, feeds: Mapping[str, Array], first_axis: int, run: Run
    ) -> list[tuple[int, int]]:
        """The elements and the memory of ever larger runs, beginning with that on `feeds`."""
        open_axes = {
            port.name: [at for at, size in enumerate(port.shape) if size < 0 and at >= first_axis]
            for port in self.inputs
        }
        probes: list[tuple[int, int]] = []
        expected = 0
        for turn in itertools.count():
            started, elements = thread_time(), max(_elements_of(feeds), 1)
            if probes and elements == probes[-1][0]:
                break  # No axis is open.
            try:
                with run.memory.borrow(expected, "measuring the model"):
                    size = self._model.measure(feeds)
            except CancelledError:
                raise
            except Exception:  # The memory or the model refuses the size.
                break
            probes.append((elements, size))
            given = _bytes_of([*feeds.values()])
            # On a slow core, a model may take long before its memory shows.
            patience = _MOST_SECONDS if size >= _SMALL_BYTES else 4 * _MOST_SECONDS
            is_enough = size >= _ENOUGH_BYTES or thread_time() - started > patience
            rows = max((len(array) for array in feeds.values() if array.ndim), default=0)
            if turn and (is_enough or given >= _ENOUGH_INPUT_BYTES or rows >= _MOST_ROWS):
                break
            # One axis at a time doubles, so that a run takes at most four times the last one.
            expected = 4 * max(size, given)
            feeds = {name: _doubled(array, open_axes[name], turn) for name, array in feeds.items()}
        return probes or [(max(_elements_of(feeds), 1), 0)]


def _doubled(array: Array, axes: list[int], turn: int) -> Array:
    return np.concatenate([array, array], axes[turn % len(axes)]) if axes else array


def _elements_of(feeds: Mapping[str, Array]) -> int:
    return sum(array.size for array in feeds.values())


def _bytes_of(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)
