"""A reply that kernels write into directly."""

from collections.abc import Sequence

import numpy as np

from lodserve_kernels._native import BlankBytes
from lodserve_kernels.plan import Output
from lodserve_proto.dtypes import NUMPY_DTYPES, Array
from lodserve_proto.errors import TooLargeError
from lodserve_proto.wording import byte_size


class Reply:
    """The bytes of `pieces`, with a writable gap in `arrays` for each Output among them.

    Every gap must be filled before `message` is sent, or it would leak old memory.
    """

    def __init__(self, pieces: Sequence[bytes | Output], limit: int) -> None:
        sizes = [len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces]
        if sum(sizes) > limit:
            raise TooLargeError(
                f"the reply would take {byte_size(sum(sizes))}, "
                f"but --max-message-size is {byte_size(limit)}"
            )
        blank = BlankBytes(sum(sizes))
        self.message = blank.bytes
        self.view = memoryview(blank)
        self.arrays: list[Array] = []
        start = 0
        for piece, size in zip(pieces, sizes, strict=True):
            if isinstance(piece, bytes):
                self.view[start : start + size] = piece
            else:
                self.arrays.append(
                    np.ndarray(piece.shape, NUMPY_DTYPES[piece.dtype], self.view, start)
                )
            start += size
