"""Pads LoD sequences into a model's batches, and cuts the padding off its results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lodserve_proto.dtypes import NUMPY_DTYPES, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_server.pipelines.feeders import Feeder, first_rows, padded_rows
from lodserve_server.pipelines.parts import map_parts
from lodserve_server.pipelines.step import Run

# Padding a sequence by this many positions costs less than another run of the model.
_CHEAP_PADDING_LENGTH = 8


@dataclass(frozen=True)
class Padding:
    """How sequences are padded, and which of the model's inputs say where the padding is."""

    values: Mapping[str, float]  # By input. Any other input is padded with 0.
    on_left: bool
    min_length: int
    mask: str | None
    mask_values: tuple[float, float]  # For a real position, and for padding.
    positions: str | None
    lengths: str | None


@dataclass
class SequenceFeeder(Feeder):
    """Feeds a model whose items are the LoD sequences of its inputs."""

    axis: int
    fixed_length: int  # This is 0 if the model takes any length.
    padding: Padding
    may_pad: bool = True  # If not, only sequences of equal length run together.
    may_join: bool = True  # If not, each sequence runs alone.

    def run(self, tensors: dict[str, Tensor], run: Run) -> list[Tensor]:
        name, first = next(iter(tensors.items()))
        sequences, others = self.sort_inputs(tensors)
        lengths = np.diff(first.lod[-1]).tolist()
        if 0 < self.fixed_length < max(lengths, default=0):
            raise InvalidArgumentError(
                f"{name} has a sequence of {max(lengths)}, but the model takes {self.fixed_length}"
            )
        per_item = self.batched(others, len(lengths))
        likes = {other: tensors[other].data for other in sequences}
        width = sum(math.prod(like.shape[1:]) for like in likes.values())
        width += sum(map(bool, [self.padding.mask, self.padding.positions]))

        items: list[dict[int, Array]] = [{} for _ in self.model.outputs]
        padded = [self._padded_length(n) for n in lengths]
        groups = list(self._groups(padded, width, run))

        def run_group(number: int, own: Run) -> None:
            group = groups[number]
            chunk = [lengths[index] for index in group]
            parts = {other: [each[i] for i in group] for other, each in sequences.items()}
            rows = self.fixed_batch or max(len(group), 1)
            rest = others | {other: padded_rows(others[other][group], rows) for other in per_item}
            results = self.run_padded(parts, likes, rest, own)
            length = self._padded_length(max(chunk, default=0))
            for index, result in enumerate(results):
                runs = len(first.data) / length if index in self.sequence_axes else len(lengths)
                self._check_size(result.nbytes * runs / rows)
                items[index].update(
                    zip(group or [0], self.unpad(index, result, chunk), strict=True)
                )

        costs = [sum(padded[index] for index in group) for group in groups]
        map_parts(run_group, costs, run, spread=self.model.spreads(costs))
        outputs = []
        for index, by_item in enumerate(items):
            pieces = [by_item[item] for item in range(len(by_item))]
            lod = first.lod[:-1]
            if index in self.sequence_axes:
                lod = (*lod, offsets_of([len(piece) for piece in pieces[: len(lengths)]]))
            data = pieces[0] if len(pieces) == 1 else self._concatenate(index, pieces, run)
            outputs.append(trusted_tensor(np.ascontiguousarray(data), lod))
        return outputs

    def sort_inputs(
        self, tensors: Mapping[str, Tensor]
    ) -> tuple[dict[str, list[Array]], dict[str, Array]]:
        """Returns the inputs that hold sequences, and those for a whole sequence or for all."""
        first = next(iter(tensors.values()))
        sequences, others = {}, {}
        for name, tensor in tensors.items():
            rank = len(self.ports[name].shape)
            if tensor is not first and (tensor.data.ndim == rank or not rank):
                others[name] = tensor.data
            elif not tensor.lod or not np.array_equal(tensor.lod[-1], first.lod[-1]):
                raise InvalidArgumentError(f"{name} needs a LoD, the same for every input")
            else:
                sequences[name] = tensor.sequences()
        return sequences, others

    def run_padded(
        self,
        sequences: Mapping[str, Sequence[Array]],
        likes: Mapping[str, Array],
        others: Mapping[str, Array],
        run: Run,
    ) -> list[Array]:
        """Makes one run on sequences whose rows have the shape and dtype of those of `likes`."""
        lengths = [len(sequence) for sequence in next(iter(sequences.values()))]
        rows = self.fixed_batch or max(len(lengths), 1)
        length = self._padded_length(max(lengths, default=0))
        size = rows * length * sum(a.itemsize * math.prod(a.shape[1:]) for a in likes.values())
        self._check_size(size)
        with self._padding_memory(size, run):
            feeds = {n: self._stack(n, sequences[n], likes[n], rows, length) for n in sequences}
            feeds |= self._describe_padding(lengths + [0] * (rows - len(lengths)), length)
            return self.infer({**others, **feeds}, run, rows)

    def unpad(self, index: int, result: Array, lengths: list[int]) -> list[Array]:
        """Returns each sequence's part of a result. With no sequence, it returns one empty part."""
        name, axis = self.model.outputs[index].name, self.sequence_axes.get(index)
        rows = self.fixed_batch or max(len(lengths), 1)
        if rows == 1 and (axis == 0 or result.shape[:1] != (1,)) and not axis:
            result, axis = result[None], None if axis is None else 1  # It has no batch axis.
        if axis is None:
            return np.split(first_rows(name, result, len(lengths), rows), len(lengths) or 1)
        result = np.moveaxis(first_rows(name, result, rows, rows), axis, 1)
        length = self._padded_length(max(lengths, default=0))
        if result.shape[1] == length:
            return [result[item, self._span(n, length)] for item, n in enumerate(lengths or [0])]
        if len({self._padded_length(n) for n in lengths}) > 1:
            raise InvalidArgumentError(
                f"the output {name} is not as long as the input, so the step needs max_batch = 1"
            )
        return [result[item] if n else result[item, :0] for item, n in enumerate(lengths or [0])]

    def _padded_length(self, length: int) -> int:
        return self.fixed_length or max(length, self.padding.min_length)

    def _span(self, count: int, length: int) -> slice:
        return slice(length - count, length) if self.padding.on_left else slice(count)

    def _groups(self, lengths: list[int], width: int, run: Run) -> Iterator[list[int]]:
        """Yields the indices of the sequences in each run of the model.

        Sequences of similar length run together, because padding costs as much to compute as data.
        """
        group: list[int] = []
        most = shortest = 0
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if group and (len(group) == most or lengths[index] < shortest):
                yield group
                group = []
            if not group:
                length = lengths[index]
                most = self._items_per_run(length * width, run) if self.may_join else 1
                slack = length if self.fixed_batch else max(length // 4, _CHEAP_PADDING_LENGTH)
                shortest = length - slack * self.may_pad
            group.append(index)
        yield group

    def _stack(
        self, name: str, sequences: Sequence[Array], like: Array, rows: int, length: int
    ) -> Array:
        if like.ndim < self.axis:
            raise InvalidArgumentError(f"rows of shape {list(like.shape[1:])} do not fit the model")
        shape = [rows, *like.shape[1:]]
        shape.insert(self.axis, length)
        fill = "" if like.dtype == object else self.padding.values.get(name, 0)
        batch = np.full(shape, fill, like.dtype)
        positions_first = np.moveaxis(batch, self.axis, 1)
        for index, sequence in enumerate(sequences):
            positions_first[index, self._span(len(sequence), length)] = sequence
        return batch

    def _describe_padding(self, lengths: list[int], length: int) -> dict[str, Array]:
        padding, counts = self.padding, np.array(lengths, np.int64)[:, None]
        positions = np.arange(length) - (length - counts) * padding.on_left
        is_real = (positions >= 0) & (positions < counts)
        feeds = {}
        if padding.mask:
            feeds[padding.mask] = self._spread(
                padding.mask, np.where(is_real, *padding.mask_values)
            )
        if padding.positions:
            feeds[padding.positions] = self._spread(padding.positions, positions * is_real)
        if padding.lengths:
            rank = len(self.ports[padding.lengths].shape)
            feeds[padding.lengths] = counts.reshape(-1, *[1] * (rank - 1))
        return {n: a.astype(NUMPY_DTYPES[self.ports[n].dtype], order="C") for n, a in feeds.items()}

    def _spread(self, name: str, values: Array) -> Array:
        """Lays `[rows, length]` out for an input of a higher rank, such as `[rows, 1, T, T]`."""
        rows, length = values.shape
        declared = self.ports[name].shape[1:]
        if len(declared) < 2:
            return values
        axes = [axis for axis, size in enumerate(declared) if size in (-1, self.fixed_length)]
        along = axes[-1] if axes else len(declared) - 1
        # Of open axes, only the last two are positions. One before them is for attention heads.
        shape = [length if a in axes[-2:] else abs(size) for a, size in enumerate(declared)]
        shape[along] = length
        thin = [length if axis == along else 1 for axis in range(len(declared))]
        return np.broadcast_to(values.reshape(rows, *thin), (rows, *shape))
