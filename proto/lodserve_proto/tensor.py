"""An array with a LoD."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise
from mmap import mmap
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lodserve_proto.dtypes import Array, as_array, joined
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import Lod, checked_lod, lod_from_lengths, offsets_of
from lodserve_proto.wording import shown


@dataclass(frozen=True, slots=True, init=False, eq=False, repr=False)
class Tensor:
    """An array whose rows may be grouped into ragged sequences.

        Tensor([0.1, 0.2, 0.3, 0.4, 0.5], lod=[[0, 3, 5]])  # sequences of 3 and 2 rows

    `data` is a C-contiguous NumPy array, shared with the argument where that is one already.
    `lod` is a tuple of read-only int64 offsets, outermost level first. A LoD that does not fit
    the data raises InvalidArgumentError.
    """

    data: Array
    lod: Lod

    def __init__(self, data: ArrayLike, lod: Iterable[ArrayLike] | None = ()) -> None:
        array = as_array(data)
        _set_data(self, array)
        _set_lod(self, () if lod is None else checked_lod(lod, array.shape))

    @classmethod
    def from_lengths(cls, data: ArrayLike, lengths: Iterable[ArrayLike]) -> Tensor:
        """Groups the rows of `data` by `lengths`: one list, or one per level, outermost first."""
        array, lod = as_array(data), lod_from_lengths(lengths)
        if lod and array.ndim and lod[-1][-1] != len(array):
            raise InvalidArgumentError(
                f"the lengths add up to {lod[-1][-1]}, "
                f"but must add up to the number of rows ({len(array)})"
            )
        return cls(array, lod)

    @classmethod
    def from_sequences(cls, sequences: Iterable[ArrayLike | Tensor]) -> Tensor:
        """Joins sequences of rows. If they are tensors with a LoD, the result is a level deeper."""
        parts = [part if isinstance(part, Tensor) else cls(part) for part in sequences]
        if not parts:
            return cls(np.empty(0, np.float32), [[0]])
        # A plain [] has no dtype or row shape of its own, so it takes those of its neighbours.
        filled = [part for part in parts if part.data.shape != (0,)] or parts[:1]
        first = filled[0]
        for index, part in enumerate(parts):
            if part.data.ndim == 0:
                raise InvalidArgumentError(f"sequence {index} is a scalar, not a list of rows")
            if part.data.shape != (0,) and part.data.shape[1:] != first.data.shape[1:]:
                raise InvalidArgumentError(
                    f"sequence {index} has rows of shape {list(part.data.shape[1:])}, "
                    f"but the first has {list(first.data.shape[1:])}"
                )
            if len(part.lod) != len(parts[0].lod):
                raise InvalidArgumentError(
                    f"sequence {index} has {len(part.lod)} LoD levels, "
                    f"but the first has {len(parts[0].lod)}"
                )
        outer = [len(part.lod[0]) - 1 if part.lod else len(part.data) for part in parts]
        inner = [
            np.concatenate([np.diff(level) for level in levels])
            for levels in zip(*(part.lod for part in parts), strict=True)
        ]
        data = joined([part.data for part in filled])
        return cls(data, [offsets_of(outer), *map(offsets_of, inner)])

    def sequences(self) -> list[Array]:
        """Views of the rows of each sequence of the last level."""
        if not self.lod:
            raise InvalidArgumentError("the tensor has no LoD, so it has no sequences")
        return [self.data[begin:end] for begin, end in pairwise(self.lod[-1].tolist())]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.data, dtype) if copy else np.asarray(self.data, dtype)

    def __repr__(self) -> str:
        levels = ", ".join(np.array2string(level, separator=", ") for level in self.lod)
        return f"Tensor({self.data!r}, lod=[{levels}])" if self.lod else f"Tensor({self.data!r})"

    def __reduce__(self) -> tuple[type[Tensor], tuple[Array, Lod]]:
        return Tensor, (self.data, self.lod)


# The slots' own setters bypass the frozen check, at a third of object.__setattr__'s cost.
_set_data = Tensor.__dict__["data"].__set__
_set_lod = Tensor.__dict__["lod"].__set__
_new = object.__new__

Input: TypeAlias = Tensor | ArrayLike | Sequence[Tensor | ArrayLike]
Tensors: TypeAlias = dict[str, Tensor | list[Tensor]]


def trusted_tensor(data: Array, lod: Lod = ()) -> Tensor:
    """Wraps an array and a LoD that are already known to be sound, checking neither."""
    tensor = _new(Tensor)
    _set_data(tensor, data)
    _set_lod(tensor, lod)
    return tensor


def as_tensors(inputs: Mapping[str, Any]) -> Tensors:
    """A caller's inputs as tensors. A list of tensors or arrays stays a list, for a list slot."""
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InvalidArgumentError(
            f"inputs must map slot names to tensors, as in {{'X': ...}}, not be {shown(inputs)}"
        )
    tensors: Tensors = {}
    for slot, value in inputs.items():
        try:
            if isinstance(value, Tensor):
                tensors[slot] = value
            elif isinstance(value, (list, tuple)) and value and _is_tensor_list(value):
                tensors[slot] = [v if isinstance(v, Tensor) else Tensor(v) for v in value]
            elif value is not None:
                tensors[slot] = trusted_tensor(as_array(value))
        except InvalidArgumentError as error:
            raise error.within(f"input {slot}") from None
    return tensors


def _is_tensor_list(items: Sequence[Any]) -> bool:
    """Files make one tensor of bytes, unless there are arrays among them.

    A memoryview or an mmap is an array of its own, so several of one length are a matrix.
    """
    first = items[0]
    if isinstance(first, bytes | bytearray | BytesIO):
        return any(type(item) is not bytes and _is_tensor(item) for item in items)
    if isinstance(first, memoryview | mmap) and memoryview(first).format == "B":
        return any(isinstance(v, bytes | BytesIO) or np.shape(v) != np.shape(first) for v in items)
    return _is_tensor(first)


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.ndim > 0)
