"""Hands ONNX Runtime a model with its external weights inlined, through a pipe.

ONNX Runtime maps external weights for the life of a session, so a write to their file would change
the answers, and a truncation would raise SIGBUS. Its calls that take weights from memory add a
whole copy to the load's peak. A pipe adds none, and needs no writable folder.
"""

import marshal
import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lodserve_server.runtimes import concatenate
from lodserve_server.runtimes.onnx_files import (
    BITS,
    LENGTH_DELIMITED,
    RAW_DATA,
    FileRange,
    Message,
    StoredTensor,
)

# Protobuf parses at most 2 GiB. The margin is for the lengths that inlining makes longer.
_MOST_INLINED_BYTES = (1 << 31) - (1 << 24)

_Piece = bytes | FileRange


def too_large_to_inline(outline: Message) -> list[StoredTensor]:
    """The fewest initializers that must be passed separately for the rest to fit in a message."""
    size = outline.place.end + sum(_external_size(message.tensor) for message in outline.walk())
    graphs = (child for child in outline.children if child.kind == "graph")
    initializers = (child.tensor for graph in graphs for child in graph.children if child.tensor)
    separate = []
    for tensor in sorted(initializers, key=_external_size, reverse=True):
        # NumPy has no type for a packed tensor's elements.
        is_plain = 0 < math.prod(tensor.dims) <= _external_size(tensor)
        if size > _MOST_INLINED_BYTES and is_plain and tensor.data_type in BITS:
            separate.append(tensor)
            size -= _external_size(tensor)
    return separate


@contextmanager
def open_inlined(path: Path, outline: Message, separate: list[StoredTensor]) -> Iterator[int]:
    """Gives a file descriptor from which the model can be read once."""
    if not outline.weight_files():
        with path.open("rb") as file:
            yield file.fileno()
        return
    pieces = [
        piece if isinstance(piece, bytes) else (bytes(piece.path), piece.start, piece.size)
        for piece in _body(path, outline, {id(tensor) for tensor in separate})
    ]
    # A thread could not write the pipe, because ONNX Runtime before 1.31 reads with the GIL held.
    command = [sys.executable, "-I", "-S", concatenate.__file__]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as writer:
        assert writer.stdin
        assert writer.stdout
        with suppress(BrokenPipeError), writer.stdin:
            marshal.dump(pieces, writer.stdin)
        yield writer.stdout.fileno()
    if writer.returncode:
        raise OSError("its weights could not be read")


def _body(path: Path, message: Message, separate: set[int]) -> list[_Piece]:
    if (tensor := message.tensor) and tensor.external and id(tensor) not in separate:
        kept = [FileRange(path, field.start, field.end - field.start) for field in tensor.kept]
        return [*kept, *_field(RAW_DATA, [tensor.external])]
    pieces: list[_Piece] = []
    start = message.place.body
    for child in message.children:
        if child.weight_files():
            pieces.append(FileRange(path, start, child.place.start - start))
            pieces += _field(child.place.number, _body(path, child, separate))
            start = child.place.end
    return [*pieces, FileRange(path, start, message.place.end - start)]


def _field(number: int, body: list[_Piece]) -> list[_Piece]:
    size = sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in body)
    return [_varint(number << 3 | LENGTH_DELIMITED) + _varint(size), *body]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _external_size(tensor: StoredTensor | None) -> int:
    return tensor.external.size if tensor and tensor.external else 0
