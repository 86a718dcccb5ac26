"""Cuts a batch into runs that a model can take, and carries the LoD across them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np

from lodserve_kernels.limits import Limits
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import byte_size
from lodserve_server.pipelines.metered_model import MeteredModel
from lodserve_server.pipelines.parts import map_parts
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.model import ModelPort

# A copy below this many bytes is not worth a reservation.
_SMALL_COPY = 1 << 18


@dataclass
class Feeder(ABC):
    """Runs a model on a batch of any size, in as many parts as the model needs."""

    model: MeteredModel
    ports: dict[str, ModelPort]
    fixed_batch: int  # This is 0 if the model takes any batch size.
    max_batch: int
    limits: Limits
    # By index, the outputs that give a sequence for each item, and the axis that it runs along.
    sequence_axes: dict[int, int] = field(default_factory=dict, kw_only=True)
    # If so, an item's answer depends on its batch, which is then not cut for speed.
    mixes_items: bool = field(default=False, kw_only=True)

    @abstractmethod
    def run(self, tensors: dict[str, Tensor], run: Run) -> list[Tensor]: ...

    def infer(self, feeds: Mapping[str, Array], run: Run, items: int = 1) -> list[Array]:
        """Makes one run of the model."""
        for name, array in feeds.items():
            wanted = self.ports[name].shape
            # A model that declares no shape looks like one that declares a scalar, so an empty
            # shape is not checked.
            if wanted and not fits(array.shape, wanted):
                raise InvalidArgumentError(
                    f"{name} has shape {list(array.shape)}, but the model takes {list(wanted)}"
                )
        aligned = {name: a if a.flags.aligned else a.copy() for name, a in feeds.items()}
        return self.model.run(aligned, run, items=items)

    def output_shape(self, index: int) -> tuple[int, ...]:
        """The shape of the step's output as far as the model declares it, or () if it does not."""
        shape = self.model.outputs[index].shape
        axis = self.sequence_axes.get(index, 0)
        return shape and (-1, *shape[1:axis], *shape[axis + 1 :])

    def batched(self, arrays: Mapping[str, Array], count: int) -> list[str]:
        """Returns the inputs that have a row for each of `count` items.

        An input with a fixed size of its own is left out, even if that size happens to be `count`.
        """
        sizes = ((), (-1,), (self.fixed_batch,))
        return [
            name
            for name, array in arrays.items()
            if self.ports[name].shape[:1] in sizes and array.shape[:1] == (count,)
        ]

    def _items_per_run(self, elements: int, run: Run) -> int:
        return self.fixed_batch or min(self.max_batch, self.model.items_that_fit(elements, run))

    def _check_size(self, size: float) -> None:
        if size > self.limits.max_output_size:
            raise TooLargeError(
                f"this batch would take about {byte_size(size)}, past {self.limits.output_limit()}"
            )

    def _padding_memory(self, size: int, run: Run) -> AbstractContextManager[None]:
        return nullcontext() if size < _SMALL_COPY else run.memory.borrow(size, "padding the batch")

    def _concatenate(self, index: int, parts: Sequence[Array], run: Run) -> Array:
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            name = self.model.outputs[index].name
            raise InvalidArgumentError(
                f"the output {name} is {list(min(shapes))} for one item and {list(max(shapes))} "
                "for another; send one item at a time, or list it in the step's sequence_outputs"
            )
        if (size := sum(part.nbytes for part in parts)) >= _SMALL_COPY:
            run.memory.take(size, "joining the model's results")
        return np.concatenate(parts)


@dataclass
class WholeFeeder(Feeder):
    """Feeds a model whose first axis is not a batch, in one run."""

    def run(self, tensors: dict[str, Tensor], run: Run) -> list[Tensor]:
        first = next(iter(tensors.values()))
        arrays = {name: tensor.data for name, tensor in tensors.items()}
        if first.data.shape[:1] != (0,):
            return _with_lod(self.infer(arrays, run), first)
        # Many models refuse no rows, so one row is run for the shapes of the outputs.
        arrays |= {
            n: padded_rows(arrays[n], self.fixed_batch or 1) for n in self.batched(arrays, 0)
        }
        return _with_lod([np.atleast_1d(result)[:0] for result in self.infer(arrays, run)], first)

    def output_shape(self, index: int) -> tuple[int, ...]:
        return self.model.outputs[index].shape


@dataclass
class RowFeeder(Feeder):
    """Feeds a model whose items are the rows of its inputs."""

    # These inputs were not cut into rows at load, so nothing shows that cutting them is safe.
    untested: frozenset[str] = frozenset()

    def run(self, tensors: dict[str, Tensor], run: Run) -> list[Tensor]:
        first = next(iter(tensors.values()))
        arrays = {name: tensor.data for name, tensor in tensors.items()}
        count = len(first.data) if first.data.ndim else 1
        if count == (self.fixed_batch or 1) and not self.sequence_axes:
            return _with_lod(self.infer(arrays, run, count), first)
        batched = self.batched(arrays, count)
        elements = sum(math.prod(arrays[name].shape[1:]) for name in batched)
        step = 1 if self.sequence_axes else self._items_per_run(elements, run)
        if run.has_all_cores and count > 1 and not (self.fixed_batch or self.mixes_items):
            even = min(step, math.ceil(count / self.model.cores))
            step = even if self.model.spreads(_cut(count, even)) else step
        may_split = self.untested.isdisjoint(batched)
        if (
            count
            and not (self.fixed_batch or self.sequence_axes)
            and (count <= step or not may_split)
        ):
            return _with_lod(self.infer(arrays, run, count), first)

        counts = _cut(count, step)
        size = done = 0

        def run_chunk(index: int, own: Run) -> list[Array]:
            nonlocal size, done
            part = {name: arrays[name][index * step : (index + 1) * step] for name in batched}
            results = self._run_part(arrays, part, counts[index], own)
            added = sum(result.nbytes for result in results)
            size, done = size + added, done + counts[index]
            self._check_size(size if self.sequence_axes else size * count / max(done, 1))
            return results

        chunks = map_parts(run_chunk, counts, run, spread=self.model.spreads(counts))
        outputs = []
        for index, parts in enumerate(zip(*chunks, strict=True)):
            lengths = [len(part) for part in parts[:count]]
            level = [offsets_of(lengths)] if index in self.sequence_axes else []
            outputs.append(Tensor(self._concatenate(index, parts, run), [*first.lod, *level]))
        return outputs

    def _run_part(
        self, arrays: dict[str, Array], part: dict[str, Array], items: int, run: Run
    ) -> list[Array]:
        rows = self.fixed_batch or max(items, 1)
        size = sum(array.itemsize * math.prod(array.shape[1:]) for array in part.values()) * rows
        with self._padding_memory(size * (rows != items), run):
            feeds = {name: padded_rows(array, rows) for name, array in part.items()}
            results = self.infer(arrays | feeds, run, rows)
        return [self._own_rows(index, result, items, rows) for index, result in enumerate(results)]

    def _own_rows(self, index: int, result: Array, items: int, rows: int) -> Array:
        """Returns the rows of a result that belong to real items, rather than to padding."""
        name, axis = self.model.outputs[index].name, self.sequence_axes.get(index)
        result = np.atleast_1d(result)
        if axis is None:
            return first_rows(name, result, items, rows)
        own = result[0] if axis else _one_copy(name, result, rows)
        return own if items else own[:0]


def _cut(count: int, step: int) -> list[int]:
    """The items of each run. An empty batch still runs, since only the model knows its shapes."""
    return [min(step, count - start) for start in range(0, max(count, 1), step)]


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(
        size in (-1, given) for size, given in zip(declared, shape, strict=True)
    )


def padded_rows(array: Array, rows: int) -> Array:
    """Fills a batch with copies of its last row, which the model is as sure to take as that row."""
    if len(array) == rows:
        return array
    if not len(array):
        return np.full((rows, *array.shape[1:]), "" if array.dtype == object else 0, array.dtype)
    return array[np.minimum(np.arange(rows), len(array) - 1)]


def first_rows(name: str, result: Array, items: int, rows: int) -> Array:
    if result.shape[:1] != (rows,):
        raise InvalidArgumentError(
            f"the output {name} has shape {list(result.shape)}, not a row for each of {rows} "
            "items; if it has any number of rows for an item, list it in sequence_outputs, "
            "or set split = false to give the model each call whole"
        )
    return result[:items]


def _one_copy(name: str, result: Array, copies: int) -> Array:
    """Returns one image's detections, from those of a batch of `copies` of that image."""
    if copies == 1:
        return result
    count, rest = divmod(len(result), copies)
    if rest:
        raise InvalidArgumentError(
            f"the output {name} has {len(result)} rows for {copies} copies of one item, so they "
            "cannot be told apart; export the model with a batch of 1"
        )
    # The model may sort its rows by image or by score. The right reading finds the copies alike.
    by_image = result.reshape(copies, count, *result.shape[1:])
    by_score = result.reshape(count, copies, *result.shape[1:]).swapaxes(0, 1)
    own: Array = min(by_image, by_score, key=lambda each: np.count_nonzero(each != each[0]))[0]
    return own


def _with_lod(results: Sequence[Array], first: Tensor) -> list[Tensor]:
    """An output that has one row for each of the first input's keeps its LoD."""
    rows = first.data.shape[:1]
    return [Tensor(result, first.lod if result.shape[:1] == rows else None) for result in results]
