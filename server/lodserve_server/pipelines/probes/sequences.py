"""Finds out which outputs of a model are sequences, and whether padding changes its answers."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import OverloadedError
from lodserve_proto.tensor import Tensor
from lodserve_server.pipelines.feeders import padded_rows
from lodserve_server.pipelines.memory import NoRoomError
from lodserve_server.pipelines.probes.common import Verdict, attempt, difference, varied
from lodserve_server.pipelines.sequence_feeder import SequenceFeeder
from lodserve_server.pipelines.step import Run

_Item = dict[str, Array]

# The second probe is at least this long, so that an output grows even after a large stride.
_LONG = 64
# Attention takes memory by the square of the length, so no probe is longer than this.
_LONGEST = 8192


class SequenceProbe:
    """Runs sequences of two lengths alone and together, and sets up the feeder to suit."""

    def __init__(self, feeder: SequenceFeeder, tensors: dict[str, Tensor], run: Run) -> None:
        self.verdict = Verdict()
        self._feeder, self._run = feeder, run
        sequences, self._others = feeder.sort_inputs(tensors)
        self._likes = {name: tensors[name].data for name in sequences}
        lengths = [len(sequence) for sequence in next(iter(sequences.values()))]
        self._per_item = feeder.batched(self._others, len(lengths))
        self._length = max(*lengths, feeder.padding.min_length, 1)
        self._is_varied = True

    def settle(self, listed: Sequence[int] | None, longest: int | None) -> None:
        """`listed` is the key `sequence_outputs`, and `longest` a tokenizer's `max_length`."""
        feeder = self._feeder
        feeder.sequence_axes = dict.fromkeys(self._declared() if listed is None else listed, 1)
        length = min(self._length, feeder.fixed_length or self._length)
        if (short := self._alone(length, 0)) is None:
            self._is_varied = False
            if (short := self._alone(length, 0)) is None:
                return  # The dry run goes on to report why the model refuses its example.
        fixed = feeder.fixed_length
        others = [fixed] if fixed else [length * max(3, -(-_LONG // length)), 2 * length]
        tried = (self._alone(n, 1) for n in [*others, length + 1, max(length // 2, 1)])
        if other := next(filter(None, tried), None):
            self._find_sequences(short[1], other[1], listed)
            self._try_joining(short, other)
        else:
            feeder.may_pad = False
        if longest:
            self._try_longest(longest, length)

    def _declared(self) -> list[int]:
        sizes = ((-1,), (self._feeder.fixed_length,))
        return [i for i, port in enumerate(self._feeder.model.outputs) if port.shape[1:2] in sizes]

    def _find_sequences(
        self, short: list[Array], long: list[Array], listed: Sequence[int] | None
    ) -> None:
        feeder, axes = self._feeder, self._feeder.sequence_axes
        for index, (a, b) in enumerate(zip(short, long, strict=True)):
            name = feeder.model.outputs[index].name
            grown = [axis for axis in range(min(a.ndim, b.ndim)) if a.shape[axis] != b.shape[axis]]
            if feeder.fixed_length:
                grown = [axis for axis in range(1, a.ndim) if a.shape[axis] == feeder.fixed_length]
            if listed is not None:
                if index in listed:
                    axes[index] = grown[0] if grown else min(a.ndim - 1, 1)
            elif index not in axes:
                if grown and not feeder.fixed_length:
                    self._unlisted(index, grown, a)
            elif not grown and a.shape[1:2] != (0,):
                del axes[index]
            elif feeder.fixed_length and a.ndim == 2 and not self._follows_positions(index):
                del axes[index]
                self.verdict.warnings.append(
                    f"the output {name} is as wide as the input is long, but does not follow its "
                    "positions, so it is taken as one row; set sequence_outputs to say which"
                )
            elif grown:
                axes[index] = grown[0]

    def _unlisted(self, index: int, grown: list[int], result: Array) -> None:
        """Handles an output that grows with the input, though its axis 1 is not declared open."""
        feeder = self._feeder
        if grown == [0]:
            feeder.sequence_axes[index] = 0
        elif len(grown) == 1:
            indices = sorted([*feeder.sequence_axes, index])
            names = json.dumps([feeder.model.outputs[i].name for i in indices], ensure_ascii=False)
            self.verdict.warnings.append(
                f"axis {grown[0]} of an output of shape {list(result.shape)} grows with the input, "
                f"so sequences of unequal length are refused; set sequence_outputs = {names}"
            )

    def _follows_positions(self, index: int) -> bool:
        """Whether changing one position changes the output most at that same position.

        With a fixed length, nothing else tells a score for each position from as many classes.
        """
        length = self._feeder.fixed_length
        base, other = self._item(length, 1), self._item(length, 2)
        before = self._infer([base])
        hits = []
        for at in sorted({length // 3, length // 2, 2 * length // 3, length - 1}):
            changed = {name: rows.copy() for name, rows in base.items()}
            for name, rows in changed.items():
                unlike = [r for r in (*other[name], *base[name]) if np.any(r != rows[at])]
                rows[at] = unlike[0] if unlike else rows[at]
            after = self._infer([changed])
            if before and after and before[index].dtype.kind == "f":
                change = np.abs(after[index][0] - before[index][0])
                # A change that reaches no earlier position is a sequence's too.
                hits.append(not change[:at].any() or change[at] > np.delete(change, at).max())
        return 2 * sum(hits) >= len(hits)

    def _try_joining(self, *probes: tuple[_Item, list[Array]]) -> None:
        feeder = self._feeder
        if feeder.max_batch == 1 or self._joins(probes):
            return
        feeder.may_pad = False
        twin = self._alone(_length_of(probes[0][0]), 2)
        if not feeder.fixed_length and twin and self._joins([probes[0], twin]):
            advice = "" if feeder.padding.mask else "; a mask may lift that"
            self.verdict.notes.append(
                f"padding changes the model's answer, so only equal lengths run together{advice}"
            )
        else:
            feeder.may_join = False
            self.verdict.notes.append(
                "a batch changes the model's answer, so each sequence runs alone"
            )

    def _joins(self, probes: Sequence[tuple[_Item, list[Array]]]) -> bool:
        """Whether each sequence gets in one run what it got alone."""
        unpad, lengths = self._feeder.unpad, [_length_of(item) for item, _ in probes]
        joined = self._infer([item for item, _ in probes])

        def agree(results: list[Array]) -> bool:
            return not any(
                difference(part, unpad(index, alone[index], [length])[0])
                for index, result in enumerate(results)
                for part, length, (_, alone) in zip(
                    unpad(index, result, lengths), lengths, probes, strict=True
                )
            )

        return bool(joined and attempt(self._run, partial(agree, joined)))

    def _try_longest(self, longest: int, works: int) -> None:
        fails = min(longest, _LONGEST)
        if self._feeder.fixed_length:
            works, fails = self._feeder.fixed_length, 0
        else:
            try:
                if fails <= works or self._alone(fails, 0):
                    return
                while fails - works > 1:
                    middle = (works + fails) // 2
                    works, fails = (middle, fails) if self._alone(middle, 0) else (works, middle)
            except (OverloadedError, NoRoomError, MemoryError):
                self.verdict.warnings.append(f"there was no memory to try {fails} tokens")
                return
        if works < longest:
            self.verdict.broken_rules.append(
                f"the tokenizer gives up to {longest} tokens, but the model runs on at most "
                f"{works}; set the tokenizer's max_length = {works}"
            )

    def _item(self, length: int, number: int) -> _Item:
        return {
            name: varied(like, [length, *like.shape[1:]], number)
            if self._is_varied
            else padded_rows(like[:length], length)
            for name, like in self._likes.items()
        }

    def _alone(self, length: int, number: int) -> tuple[_Item, list[Array]] | None:
        item = self._item(length, number)
        results = self._infer([item])
        return (item, results) if results else None

    def _infer(self, items: Sequence[_Item]) -> list[Array] | None:
        rows = self._feeder.fixed_batch or len(items)
        sequences = {name: [item[name] for item in items] for name in self._likes}
        others = self._others | {n: padded_rows(self._others[n][:1], rows) for n in self._per_item}
        probe = partial(self._feeder.run_padded, sequences, self._likes, others, self._run)
        return attempt(self._run, probe)


def _length_of(item: _Item) -> int:
    return len(next(iter(item.values())))
