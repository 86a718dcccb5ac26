"""A model whose runs reserve their working memory, which it learns from its first run."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import OverloadedError, TooLargeError
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.arena import KEPT_BYTES
from lodserve_server.runtimes.model import Model

# Probes grow until one takes this much memory or time.
_ENOUGH_BYTES, _ENOUGH_SECONDS = 12 << 20, 0.2
_SMALL_BYTES = 1 << 20
_MARGIN = 1.15
# A steeper growth than this power of an item's size is taken to be quadratic, as in attention.
_MOST_LINEAR_POWER = 1.35
# Results can keep a whole block of the runtime's arena, so those of a larger run are copied out.
_LARGE_RUN_BYTES = 32 << 20


@dataclass(frozen=True)
class _Cost:
    """The memory of a run is proportional to its items, and to their size or its square."""

    bytes_per_element: float
    measured_elements: int
    is_quadratic: bool = False

    def of_item(self, elements: float) -> float:
        beyond = max(elements / self.measured_elements, 1) if self.is_quadratic else 1
        return elements * self.bytes_per_element * beyond * _MARGIN


class MeteredModel:
    def __init__(self, model: Model) -> None:
        self.inputs, self.outputs = model.inputs, model.outputs
        self._model = model
        self._cost: _Cost | None = None

    def items_that_fit(self, elements: int, run: Run) -> int:
        """The most items for one run, at least 1. An item has `elements` in all its inputs."""
        if self._cost is None or not elements:
            return sys.maxsize
        return max(int(run.memory.spare / self._cost.of_item(elements)), 1)

    def run(self, feeds: Mapping[str, Array], run: Run, items: int = 1) -> list[Array]:
        """`feeds` hold this many `items`, padding included. Memory for the results stays taken."""
        items, memory, held = max(items, 1), run.memory, run.memory.held
        if self._cost is None:
            results = self._model.run(feeds, run)
            peak = memory.peak
            self._cost = self._learn(feeds, items, _bytes_of(results), run)
            memory.peak = peak  # The probes are no call's need.
            del results
        need = int(items * self._cost.of_item(_elements_of(feeds) / items))
        memory.take(need, f"running the model on {list(next(iter(feeds.values())).shape)}")
        try:
            results = self._model.run(feeds, run)
            if need > _LARGE_RUN_BYTES:
                results = [result.copy() for result in results]
                self._model.release_memory(feeds)
        except BaseException:
            memory.resize(held, "")
            raise
        memory.resize(held + _bytes_of(results), "keeping the model's results")
        return results

    def _learn(self, feeds: Mapping[str, Array], items: int, result_bytes: int, run: Run) -> _Cost:
        """Grows the axes that the model leaves open, until a run is large enough to measure."""
        elements = max(_elements_of(feeds), 1)
        # A run too small to measure still holds its inputs and results, and something between.
        least = 2 * max(_bytes_of([*feeds.values()]) + result_bytes, 1) / elements
        probes = []
        for first_axis in (1, 0):  # The batch grows only if the items themselves cannot.
            probes = self._probe(feeds, first_axis, run)
            if len(probes) > 1 or probes[0][1] >= _ENOUGH_BYTES:
                break
        *smaller, (elements, size) = probes
        if size < _SMALL_BYTES:
            return _Cost(least, elements)
        is_quadratic = False
        if smaller and smaller[-1][1] >= _SMALL_BYTES:
            growth = (size + KEPT_BYTES) / (smaller[-1][1] + KEPT_BYTES)
            is_quadratic = math.log(growth, elements / smaller[-1][0]) > _MOST_LINEAR_POWER
        per_item = elements // items if first_axis else elements
        return _Cost(max((size + KEPT_BYTES) / elements, least), max(per_item, 1), is_quadratic)

    def _probe(
        self, feeds: Mapping[str, Array], first_axis: int, run: Run
    ) -> list[tuple[int, int]]:
        """The elements and the memory of ever larger runs, beginning with that on `feeds`."""
        open_axes = {
            port.name: [
                axis for axis, size in enumerate(port.shape) if size < 0 <= axis - first_axis
            ]
            for port in self.inputs
        }
        most_open = max(map(len, open_axes.values()), default=0)
        probes: list[tuple[int, int]] = []
        expected = 0
        while True:
            started, elements = perf_counter(), max(_elements_of(feeds), 1)
            try:
                with run.memory.borrow(expected, "measuring the model"):
                    size = self._model.measure(feeds)
            except (OverloadedError, TooLargeError):
                return probes
            except Exception:  # The model refuses the size, as one with few positions does.
                return probes or [(elements, 0)]
            if probes and elements == probes[-1][0]:
                return probes
            probes.append((elements, size))
            size = max(size, _bytes_of([*feeds.values()]))
            if not most_open or size >= _ENOUGH_BYTES or perf_counter() - started > _ENOUGH_SECONDS:
                return probes
            factor = 4 if most_open == 1 and size < _SMALL_BYTES else 2
            expected = size * factor ** max(most_open, 2)
            feeds = {name: _tiled(array, open_axes[name], factor) for name, array in feeds.items()}


def _tiled(array: Array, axes: list[int], factor: int) -> Array:
    return np.tile(array, [factor if axis in axes else 1 for axis in range(array.ndim)])


def _elements_of(feeds: Mapping[str, Array]) -> int:
    return sum(array.size for array in feeds.values())


def _bytes_of(arrays: list[Array]) -> int:
    return sum(array.nbytes for array in arrays)
