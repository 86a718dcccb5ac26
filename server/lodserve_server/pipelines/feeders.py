"""Cuts a batch into runs that a model can take, and carries the LoD across them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lodserve_kernels.limits import Limits
from lodserve_proto.dtypes import NUMPY_DTYPES, Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_proto.wording import byte_size
from lodserve_server.pipelines.metered_model import MeteredModel
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.model import ModelPort

# Padding a sequence by this many positions costs less than another run of the model.
_CHEAP_PADDING_LENGTH = 8


@dataclass
class Feeder(ABC):
    """Runs a model on a batch of any size, in as many parts as the model needs."""

    _model: MeteredModel
    _ports: dict[str, ModelPort]
    _fixed_batch: int  # This is 0 if the model takes any batch size.
    _max_batch: int
    _limits: Limits

    @abstractmethod
    def run(self, tensors: dict[str, Tensor], run: Run) -> list[Tensor]: ...

    def _infer(self, feeds: dict[str, Array], run: Run) -> list[Array]:
        for name, array in feeds.items():
            wanted = self._ports[name].shape
            fits = len(wanted) == array.ndim and all(
                size in (-1, given) for size, given in zip(wanted, array.shape, strict=True)
            )
            # A model that declares no shape looks like one that declares a scalar, so an empty
            # shape is not checked.
            if wanted and not fits:
                raise InvalidArgumentError(
                    f"{name} has shape {list(array.shape)}, but the model takes {list(wanted)}"
                )
        aligned = {name: a if a.flags.aligned else a.copy() for name, a in feeds.items()}
        return self._model.run(aligned, run)

    def _check_size(self, arrays: Sequence[Array], times: float) -> None:
        size = sum(array.nbytes for array in arrays) * times
        if size > self._limits.max_output_size:
            raise TooLargeError(
                f"this batch would take about {byte_size(size)}, past {self._limits.output_limit()}"
            )


class RowFeeder(Feeder):
    """Feeds a model whose items are the rows of its inputs."""

    def run(self, tensors: dict[str, Tensor], run: Run) -> list[Tensor]:
        """An output that has one row for each item keeps the first input's LoD."""
        first = next(iter(tensors.values()))
        arrays = {name: tensor.data for name, tensor in tensors.items()}
        count = len(first.data) if first.data.ndim else 1
        if count == self._fixed_batch or (not self._fixed_batch and 0 < count <= self._max_batch):
            results = self._infer(arrays, run)
        else:
            batched = [name for name in self._batched(arrays) if arrays[name].shape[:1] == (count,)]
            chunks = []
            for start, size, rows in self._chunks(count):
                feeds = {
                    name: _padded(arrays[name][start : start + size], rows) for name in batched
                }
                chunks.append(
                    [_first_rows(r, size, rows) for r in self._infer(arrays | feeds, run)]
                )
                self._check_size(chunks[-1], count / max(size, 1))
            results = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
        return [Tensor(r, first.lod if r.shape[:1] == (count,) else None) for r in results]

    def _batched(self, names: Iterable[str]) -> list[str]:
        """Returns the inputs whose first dimension can be the batch.

        An input with a fixed size of its own is left out, even if that size happens to equal the
        number of items.
        """
        sizes = ((), (-1,), (self._fixed_batch,))
        return [name for name in names if self._ports[name].shape[:1] in sizes]

    def _chunks(self, count: int) -> list[tuple[int, int, int]]:
        """Returns each chunk's first item, number of items, and number of rows after padding.

        An empty batch still runs one row, since only the model knows its outputs' shapes.
        """
        starts = range(0, max(count, 1), self._max_batch)
        sizes = [min(self._max_batch, count - start) for start in starts]
        return [
            (at, n, self._fixed_batch or max(n, 1)) for at, n in zip(starts, sizes, strict=True)
        ]


@dataclass
class SequenceFeeder(Feeder):
    """Feeds a model whose items are the LoD sequences of its inputs."""

    _axis: int
    _mask: str | None
    _min_length: int

    def run(self, tensors: dict[str, Tensor], run: Run) -> list[Tensor]:
        """Pads each sequence to the longest of its run, and cuts the padding off the outputs."""
        name, first = next(iter(tensors.items()))
        for other, tensor in tensors.items():
            if not tensor.lod or not np.array_equal(tensor.lod[-1], first.lod[-1]):
                raise InvalidArgumentError(f"{other} needs a LoD, the same for every input")
        sequences = {other: tensor.sequences() for other, tensor in tensors.items()}
        lengths = np.diff(first.lod[-1]).tolist()
        fixed_length = self._ports[name].shape[self._axis]
        if 0 < fixed_length < max(lengths, default=0):
            raise InvalidArgumentError(
                f"{name} has a sequence of {max(lengths)}, but the model takes {fixed_length}"
            )

        items: list[dict[int, Array]] = [{} for _ in self._model.outputs]
        per_position = [_is_per_position(port, fixed_length) for port in self._model.outputs]
        padded = [fixed_length if fixed_length > 0 else max(n, self._min_length) for n in lengths]
        for group in self._groups(padded):
            chunk = [lengths[index] for index in group]
            rows = self._fixed_batch or max(len(group), 1)
            length = fixed_length if fixed_length > 0 else max([*chunk, self._min_length])
            feeds = {
                other: self._stack([sequences[other][i] for i in group], t.data, rows, length)
                for other, t in tensors.items()
            }
            if self._mask:
                mask = np.arange(length) < _padded(np.array(chunk, np.int64), rows)[:, None]
                feeds[self._mask] = mask.astype(NUMPY_DTYPES[self._ports[self._mask].dtype])
            results = self._infer(feeds, run)
            for parts, result, is_sequence in zip(items, results, per_position, strict=True):
                if is_sequence:
                    self._check_size([result], len(first.data) / length / rows)
                    pieces = _unpad(result, chunk, length)
                else:
                    self._check_size([result], len(lengths) / rows)
                    pieces = np.split(_first_rows(result, len(group), rows), len(group) or 1)
                parts.update(zip(group or [0], pieces, strict=True))

        outputs = []
        for parts, is_sequence in zip(items, per_position, strict=True):
            pieces = [parts[index] for index in range(len(parts))]
            level = [offsets_of([len(p) for p in pieces[: len(lengths)]])] if is_sequence else []
            outputs.append(trusted_tensor(np.concatenate(pieces), (*first.lod[:-1], *level)))
        return outputs

    def _groups(self, lengths: list[int]) -> list[list[int]]:
        """Returns the indices of the sequences in each run of the model.

        Sequences of similar length run together, because padding costs as much to compute as data.
        """
        groups: list[list[int]] = [[]]
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            longest = lengths[groups[-1][0] if groups[-1] else index]
            is_much_shorter = longest - lengths[index] > max(longest // 4, _CHEAP_PADDING_LENGTH)
            if len(groups[-1]) == self._max_batch or (is_much_shorter and not self._fixed_batch):
                groups.append([])
            groups[-1].append(index)
        return groups

    def _stack(self, sequences: Sequence[Array], like: Array, rows: int, length: int) -> Array:
        if like.ndim < self._axis:
            raise InvalidArgumentError(f"rows of shape {list(like.shape[1:])} do not fit the model")
        shape = [rows, *like.shape[1:]]
        shape.insert(self._axis, length)
        self._check_size([like[:1]], rows * length)
        batch = np.zeros(shape, like.dtype)
        positions_first = np.moveaxis(batch, self._axis, 1)
        for index, sequence in enumerate(sequences):
            positions_first[index, : len(sequence)] = sequence
        return batch


def _padded(array: Array, rows: int) -> Array:
    if len(array) == rows:
        return array
    fill = "" if array.dtype == object else 0
    return np.concatenate(
        [array, np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)]
    )


def _first_rows(result: Array, size: int, rows: int) -> Array:
    if result.shape[:1] != (rows,):
        raise InvalidArgumentError(
            f"an output of shape {list(result.shape)} has no row for each of the {rows} items, "
            "so the model cannot take this batch"
        )
    return result[:size]


def _is_per_position(port: ModelPort, fixed_length: int) -> bool:
    """Whether the output has a row for each position of a sequence, not one for the whole."""
    return len(port.shape) > 1 and port.shape[1] in (-1, fixed_length)


def _unpad(result: Array, lengths: list[int], padded_length: int) -> list[Array]:
    if result.shape[1] == padded_length:
        return [result[index, :length] for index, length in enumerate(lengths or [0])]
    if len(lengths) > 1:
        raise ValueError("the model changes a sequence's length, so it needs max_batch = 1")
    return [result[0] if any(lengths) else result[0, :0]]
