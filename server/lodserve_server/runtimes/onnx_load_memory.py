"""Bounds the memory that ONNX Runtime takes while it loads a model.

The factors are measured: docs/models.md has the method and the results.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lodserve_server.runtimes.onnx_files import BITS, Message, StoredTensor

_BYTES_PER_LOAD = 6 << 20
_BYTES_PER_NODE = 7 << 10
_ORT_FORMAT_COPIES = 3
_READ_AT_ONCE = 50_000_000
# A tree model keeps its trees in lists of attributes, which grow this much when they are parsed.
_LIST_COPIES = 15
_FLOAT_TYPES = (1, 10, 11, 16)
# These read a weight as it is stored. Other operators widen 16-bit floats to 32 bits.
_LOOKUPS = {"Gather", "GatherElements", "GatherND"}
_CASTS = {"Cast", "CastLike"}
# ONNX Runtime computes these at load when their inputs are weights.
_FOLDED = _CASTS | {"Add", "Concat", "Div", "Flatten", "Identity", "Mul", "Neg", "Pad", "Reshape"}
_FOLDED |= {"Slice", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze"}
_MOST_REWRITES = 3
# An attention's three matrices may be merged, and 4-bit weights get sums beside them.
_PACKED_COPIES = {"MatMul": 1.25, "MatMulNBits": 1.5}

_Readers = defaultdict[str, list[Message]]


class _Cost(NamedTuple):
    """A weight's bytes: in the file, until the load ends, while it is converted, and in gaps.

    Gaps are the copies that a load has freed, but that stay resident if they were in the heap.
    """

    stored: int
    held: float
    converting: int
    gaps: float


def peak_of_load(outline: Message, heap_room: int) -> int:
    """`heap_room` is how much of what the load frees may stay resident, as gaps in the heap."""
    if outline.kind == "ort model":
        size = outline.place.end
        return _BYTES_PER_LOAD + size * _ORT_FORMAT_COPIES + min(size, heap_room)
    nodes = [message for message in outline.walk() if message.kind == "node"]
    readers: _Readers = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    costs, in_nodes, graph = [], 0, outline.place.end
    for name, message, is_in_node in _weights(outline):
        assert message.tensor
        costs.append(_cost(message.tensor, _size(message), readers[name], readers))
        in_nodes += costs[-1].stored * is_in_node
        graph -= _size(message)
    lists = sum(_size(child) for node in nodes for child in node.children if not child.children)
    gaps = min(sum(cost.gaps for cost in costs), heap_room)
    converting = max((cost.converting for cost in costs), default=0)
    # Protobuf reads a large tensor in growing steps, and each step leaves a gap.
    steps = max((cost.stored for cost in costs if cost.stored > _READ_AT_ONCE), default=0)
    weights = min(steps, heap_room) + max(
        sum(cost.held for cost in costs) + max(converting, gaps),
        # Before anything else, the weights in nodes are copied to initializers.
        sum(cost.stored for cost in costs) + in_nodes + min(in_nodes, heap_room),
    )
    structure = len(nodes) * _BYTES_PER_NODE + 2 * graph + lists * _LIST_COPIES
    return _BYTES_PER_LOAD + structure + int(weights)


def _size(message: Message) -> int:
    return message.place.end - message.place.body


def _weights(parent: Message, output: str = "") -> Iterator[tuple[str, Message, bool]]:
    """Gives each tensor with the name by which nodes read it, and whether it is inside a node."""
    for child in parent.children:
        if child.tensor:
            yield output if parent.kind == "attribute" else child.tensor.name, child, bool(output)
        else:
            yield from _weights(child, child.outputs[0] if child.outputs else output)


def _cost(tensor: StoredTensor, in_model: int, nodes: list[Message], readers: _Readers) -> _Cost:
    """`nodes` are those that read this tensor."""
    elements = math.prod(tensor.dims)
    stored = in_model + (tensor.external.size if tensor.external else 0)
    # Small integers may be stored in fewer bytes than they take.
    stored = max(stored, elements * BITS.get(tensor.data_type, 0) // 8)
    operators = {node.op_type for node in nodes}
    if operators <= _LOOKUPS:
        return _Cost(stored, stored, stored, 0)
    is_float = tensor.data_type in _FLOAT_TYPES or bool(operators & _CASTS)
    size = max(stored, elements * 4) if is_float else stored
    folds = _chain(nodes, _FOLDED, readers)
    after = _next(nodes, readers)
    is_filter = is_float and len(tensor.dims) > 2 and not operators & {"GRU", "LSTM", "RNN"}
    is_fused = is_filter or (is_float and _chain(after, {"BatchNormalization"}, readers) > 0)
    held = max(
        size * max(_PACKED_COPIES.get(operator, 1) for operator in operators),
        stored + size * max(folds, size > stored),
        size * 2 * is_fused,
    )
    converting = size * (3 if folds or is_fused else min(len(nodes), 2))
    fusions = _chain(after, {"BatchNormalization", "Mul"}, readers) if is_filter else 0
    gaps = size * (len(nodes) + 1.2 * fusions) + (stored if size > stored else 0)
    return _Cost(stored, held, converting, gaps)


def _chain(nodes: list[Message], operators: set[str], readers: _Readers) -> int:
    """How many of `operators` follow one another, starting at `nodes`."""
    for length in range(_MOST_REWRITES):
        if not (nodes := [node for node in nodes if node.op_type in operators]):
            return length
        nodes = _next(nodes, readers)
    return _MOST_REWRITES


def _next(nodes: list[Message], readers: _Readers) -> list[Message]:
    names = {name for node in nodes for name in node.outputs if name}
    return [reader for name in names for reader in readers[name]]
