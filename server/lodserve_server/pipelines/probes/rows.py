"""Finds out whether the rows of a model's input are separate items, and what it gives for each."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor
from lodserve_server.pipelines.feeders import Feeder, RowFeeder, WholeFeeder, padded_rows
from lodserve_server.pipelines.probes.common import Verdict, attempt, difference, varied
from lodserve_server.pipelines.step import Run

_ITEMS = 3
_IMAGE_RANK = 4
# An open axis of size 1 hides what the model does along it, so it is first tried at this size.
_OPEN_SIZE = 4
# Dynamic quantisation moves an answer by less than this share of its largest value.
_QUANTISATION = 0.1


class RowProbe:
    """Runs a few different items alone and together, and picks a feeder that is right."""

    def __init__(self, feeder: RowFeeder, tensors: dict[str, Tensor], run: Run) -> None:
        self.verdict = Verdict()
        self._feeder, self._run = feeder, run
        self._example = {name: tensor.data for name, tensor in tensors.items()}
        self._first = next(iter(self._example.values()))
        self._count = len(self._first) if self._first.ndim else 1
        self._batched = feeder.batched(self._example, self._count)
        self._takes_images = any(self._example[n].ndim == _IMAGE_RANK for n in self._batched)
        self._shared: dict[str, Array] = {}
        self._items: list[dict[str, Array]] = []
        self._alone: list[list[Array]] = []

    def choose(self, split: bool | None, listed: Sequence[int] | None) -> Feeder:
        """`split` and `listed` are the step's keys `split` and `sequence_outputs`, if set."""
        feeder, outputs = self._feeder, self._feeder.model.outputs
        if split is False or not self._batched:
            return self._whole()
        has_one_row = all(port.shape[:1] == (1,) and -1 not in port.shape for port in outputs)
        if not listed and (split or (feeder.fixed_batch == 1 and has_one_row)):
            return feeder
        self._run_example()
        if not self._run_alone():
            if listed:
                feeder.sequence_axes = dict.fromkeys(listed, 0)
            if listed or feeder.fixed_batch or feeder.max_batch == 1:
                return feeder
            return self._whole("the model refuses a single row")

        if self._takes_images and any(port.shape[:1] in ((), (-1,)) for port in outputs):
            self._run_blank()
        rows = feeder.fixed_batch or 1
        shapes = [{results[i].shape for results in self._alone} for i in range(len(outputs))]
        flat = [i for i, seen in enumerate(shapes) if any(s[:1] != (rows,) for s in seen)]
        counts = [{shape[1] for shape in seen if len(shape) > 1} for seen in shapes]
        ragged = [i for i, seen in enumerate(counts) if len(seen) > 1 or 0 in seen]
        if listed:
            for index in listed:
                shape = outputs[index].shape
                has_batch_axis = shape[1:2] == (-1,) and (len(shape) > 2 or shape[0] > 0)
                feeder.sequence_axes[index] = int(
                    index not in flat and (has_batch_axis or index in ragged)
                )
            return feeder
        if flat:
            return self._without_rows(flat, may_be_detections=listed is None)
        if ragged and listed is None and self._takes_images:
            self.verdict.mixes_items = True
            self.verdict.broken_rules.append(
                "the size of an output depends on what an image shows, so a batch may fail; "
                f"set sequence_outputs = {self._names(ragged)} to get a sequence for each image"
            )
            return feeder
        feeder.untested = frozenset(self._example.keys() - self._batched)
        return feeder if feeder.fixed_batch == 1 else self._by_joining()

    def _without_rows(self, flat: list[int], *, may_be_detections: bool) -> Feeder:
        """Chooses for a model of which the outputs `flat` do not have one row for each item."""
        feeder, outputs = self._feeder, self._feeder.model.outputs
        lists = [i for i in flat if self._alone[0][i].ndim]
        is_table = [len(outputs[i].shape) != 1 or outputs[i].shape == (-1,) for i in lists]
        if may_be_detections and self._takes_images and any(is_table) and self._adds_up(lists):
            feeder.sequence_axes = dict.fromkeys(lists, 0)
            self.verdict.notes.append(
                f"each image runs alone, and gets a sequence of rows in {self._names(lists)}"
            )
            return feeder
        return self._whole(f"there is no row for each input row in {self._names(flat)}")

    def _adds_up(self, indices: list[int]) -> bool:
        """Whether two images get as many rows together as they get apart."""
        if self._feeder.fixed_batch:
            counts = (len(results[i]) for results in self._alone for i in indices)
            return not any(count % self._feeder.fixed_batch for count in counts)
        joined = self._infer([0, 1])

        def adds_up(index: int, result: Array) -> bool:
            apart = [results[index] for results in self._alone]
            # A model may cap a whole batch's rows, but only detections vary with the picture.
            return len({len(each) for each in apart}) > 1 or result.shape == (
                len(apart[0]) + len(apart[1]),
                *apart[0].shape[1:],
            )

        return joined is None or all(adds_up(index, joined[index]) for index in indices)

    def _by_joining(self) -> Feeder:
        feeder = self._feeder
        order = list(range(min(feeder.fixed_batch or _ITEMS, _ITEMS)))
        if self._takes_images and not feeder.fixed_batch:
            order = order[:2]
            elements = sum(array.size for array in self._items[0].values())
            fit = feeder.model.items_that_fit(elements, self._run)
            if feeder.max_batch == 1 or fit < len(order):
                return feeder
        joined = self._infer(order)
        if joined is None:
            if feeder.fixed_batch or feeder.max_batch == 1:
                return feeder
            if not self._takes_images:
                return self._whole(
                    "the model refused three rows (if it takes one, set max_batch = 1)"
                )
            self.verdict.notes.append("the model refuses a batch, so each image runs alone")
            return dataclasses.replace(feeder, max_batch=1)

        rows = feeder.fixed_batch or len(order)
        has_rows = all(result.shape[:1] == (rows,) for result in joined)
        if has_rows and not any(self._gaps(order, joined)):
            return feeder
        if has_rows and _gap(self._infer(order) or [], joined):
            if feeder.fixed_batch or feeder.max_batch == 1 or self._takes_images:
                self.verdict.notes.append("the model is random, so its batches cannot be tested")
                return feeder
            return self._whole("the model is random and its batches cannot be tested")
        if has_rows and self._is_quantised(order, joined):
            if feeder.max_batch > 1:
                self.verdict.mixes_items = True
                self.verdict.warnings.append(
                    "an item's answer moves a little with the rest of its batch, as with dynamic "
                    "quantisation; set max_batch = 1 for answers that repeat"
                )
            return feeder
        if feeder.max_batch == 1:
            self.verdict.warnings.append(
                "the model's rows affect each other, but max_batch = 1 runs each alone; "
                "remove it if they are one sequence, or confirm it with split = true"
            )
            return feeder
        return self._whole("the model's rows affect each other")

    def _gaps(self, order: list[int], joined: list[Array]) -> Iterator[float]:
        """Yields for each output how far the batch's rows are from those of its items alone."""
        for index, result in enumerate(joined):
            apart = [self._alone[item][index][:1] for item in order]
            is_alike = all(each.shape[1:] == result.shape[1:] for each in apart)
            yield difference(result[: len(order)], np.concatenate(apart)) if is_alike else np.inf

    def _is_quantised(self, order: list[int], joined: list[Array]) -> bool:
        """Whether items affect each other only slightly, and only through the batch's range."""
        gaps = zip(self._gaps(order, joined), joined, strict=True)
        if max((gap for gap, r in gaps if r.dtype.kind == "f"), default=np.inf) > _QUANTISATION:
            return False
        # Another order and another copy of an item keep the range, but not a sum or a recurrence.
        shuffled = order[::-1] + ([] if self._feeder.fixed_batch else [0])
        again = self._infer(shuffled)
        return again is not None and not any(
            _gap(_row(again, at), _row(joined, item)) for at, item in enumerate(shuffled)
        )

    def _whole(self, reason: str = "") -> Feeder:
        self.verdict.mixes_items = True
        feeder = self._feeder
        if reason and feeder.fixed_batch and self._count not in (0, feeder.fixed_batch):
            self.verdict.broken_rules.append(
                f"{reason}, yet its input is split or padded to the {feeder.fixed_batch} rows that "
                "it takes; give the input that shape, or confirm this with split = true"
            )
            return feeder
        if reason:
            self.verdict.notes.append(f"{reason}, so a call's input is never split or padded")
        return WholeFeeder(
            feeder.model, feeder.ports, feeder.fixed_batch, feeder.max_batch, feeder.limits
        )

    def _run_example(self) -> None:
        """The model's memory is measured on its first run, which must be an ordinary one."""
        feeder = self._feeder
        rows = feeder.fixed_batch or min(max(self._count, 1), feeder.max_batch)
        feeds = {name: padded_rows(self._example[name][:rows], rows) for name in self._batched}
        attempt(self._run, partial(feeder.infer, self._example | feeds, self._run, rows))

    def _run_alone(self) -> bool:
        for shared, items in self._candidates():
            self._shared, self._items, self._alone = shared, items, []
            while len(self._alone) < _ITEMS and (results := self._infer([len(self._alone)])):
                self._alone.append(results)
            if len(self._alone) == _ITEMS:
                return True
        return False

    def _run_blank(self) -> None:
        """A detector may find exactly one thing in each made-up image, but hardly in a blank."""
        self._items.append({name: np.zeros_like(array) for name, array in self._items[0].items()})
        if results := self._infer([_ITEMS]):
            self._alone.append(results)

    def _candidates(self) -> Iterator[tuple[dict[str, Array], list[dict[str, Array]]]]:
        """Yields shared inputs and items: the most telling first, then those more surely valid."""
        shared = {n: a for n, a in self._example.items() if n not in self._batched}
        nonzero = {
            name: varied(array, array.shape, 0)
            for name, array in shared.items()
            if array.dtype.kind == "f" and not array.any()
        }
        for kinds, grow in [("fiubO", True), ("fiubO", False), ("f", False), ("", False)]:
            items = [
                {name: self._item(name, item, kinds, grow=grow) for name in self._batched}
                for item in range(_ITEMS)
            ]
            yield shared | (nonzero if kinds else {}), items

    def _item(self, name: str, item: int, kinds: str, *, grow: bool) -> Array:
        example, declared = self._example[name], self._feeder.ports[name].shape
        if example.dtype.kind not in kinds:
            return padded_rows(example[:1], 1)
        shape = [
            _OPEN_SIZE if grow and size == 1 and declared[axis : axis + 1] == (-1,) else size
            for axis, size in enumerate(example.shape[1:], 1)
        ]
        return varied(example, [1, *shape], item)

    def _infer(self, order: Sequence[int]) -> list[Array] | None:
        rows = self._feeder.fixed_batch or len(order)
        feeds = {
            name: padded_rows(np.concatenate([self._items[item][name] for item in order]), rows)
            for name in self._batched
        }
        return attempt(
            self._run, partial(self._feeder.infer, self._shared | feeds, self._run, rows)
        )

    def _names(self, indices: Sequence[int]) -> str:
        return json.dumps([self._feeder.model.outputs[i].name for i in indices], ensure_ascii=False)


def _row(results: Sequence[Array], row: int) -> list[Array]:
    return [result[row : row + 1] for result in results]


def _gap(got: Sequence[Array], want: Sequence[Array]) -> float:
    return max(map(difference, got, want), default=np.inf)
