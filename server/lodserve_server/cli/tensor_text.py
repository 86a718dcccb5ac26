"""Formats tensors for people to read: one sequence at a time, with long ones shortened."""

from collections.abc import Iterable, Iterator

import numpy as np

from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown

_EDGE_SEQUENCES = 10
_LINE_WIDTH = 100


def heading(name: str, tensor: Tensor) -> str:
    text = f"{name}: {dtype_name(tensor.data)} {list(tensor.data.shape)}"
    levels = ", ".join(f"[{', '.join(_ends(level))}]" for level in tensor.lod)
    return f"{text}, LoD [{levels}]" if levels else text


def value_lines(tensor: Tensor) -> Iterable[str]:
    if not tensor.lod:
        return _array_lines("  ", tensor.data)
    return _sequence_lines(tensor, 0, range(len(tensor.lod[0]) - 1))


def _ends(items: Array) -> list[str]:
    if len(items) <= 2 * _EDGE_SEQUENCES:
        return [str(item) for item in items]
    return [*_ends(items[:_EDGE_SEQUENCES]), "...", *_ends(items[-_EDGE_SEQUENCES:])]


def _sequence_lines(tensor: Tensor, depth: int, sequences: range) -> Iterator[str]:
    indent = "  " * (depth + 1)
    hidden = sequences[_EDGE_SEQUENCES:-_EDGE_SEQUENCES]
    for index in sequences:
        if index in hidden:
            if index == hidden[0]:
                yield f"{indent}... {len(hidden)} more"
            continue
        begin, end = tensor.lod[depth][index : index + 2]
        label = f"{indent}sequence {index - sequences.start}:"
        if depth + 1 < len(tensor.lod):
            yield label
            yield from _sequence_lines(tensor, depth + 1, range(begin, end))
        else:
            yield from _array_lines(f"{label} ", tensor.data[begin:end])


def _array_lines(prefix: str, data: Array) -> list[str]:
    text = np.array2string(
        data,
        max_line_width=_LINE_WIDTH,
        precision=6,
        suppress_small=_has_no_tiny_values(data),
        separator=", ",
        prefix=prefix,
        formatter={"object": lambda item: repr(item) if isinstance(item, str) else shown(item)},
    )
    return (prefix + text).split("\n")


def _has_no_tiny_values(data: Array) -> bool:
    """Fixed notation reads best, unless it would show a value as 0 that is not."""
    return data.dtype.kind != "f" or not ((data != 0) & (np.abs(data) < 1e-5)).any()
