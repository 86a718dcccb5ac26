"""A reply that kernels write into directly."""

from collections.abc import Sequence

import numpy as np

from lodserve_kernels._native import BlankBytes
from lodserve_kernels.plan import Output
from lodserve_proto.dtypes import NUMPY_DTYPES, Array
from lodserve_proto.errors import TooLargeError
from lodserve_proto.wording import byte_size


class Layout:
    """The positions of a reply's parts.

    Each of `pieces` is either fixed bytes, or a name and an Output. The latter leaves a gap of the
    output's size, which a kernel fills later.
    """

    def __init__(self, pieces: Sequence[bytes | tuple[str, Output]], limit: int) -> None:
        self.fixed: list[tuple[slice, bytes]] = []
        self.gaps: dict[str, tuple[slice, Output]] = {}
        end = 0
        for piece in pieces:
            if isinstance(piece, bytes):
                self.fixed.append((slice(end, end := end + len(piece)), piece))
            else:
                name, output = piece
                self.gaps[name] = (slice(end, end := end + output.nbytes), output)
        if end > limit:
            raise TooLargeError(
                f"the reply would take {byte_size(end)}, "
                f"but --max-message-size is {byte_size(limit)}"
            )
        self.size = end


class Reply:
    """A reply's buffer, with the fixed bytes of its layout already written.

    The buffer is not zeroed. Fill every gap before sending `message`, or the reply would leak old
    memory.
    """

    def __init__(self, layout: Layout) -> None:
        blank = BlankBytes(layout.size)
        self.layout = layout
        self.message = blank.bytes
        self.view = memoryview(blank)
        for span, piece in layout.fixed:
            self.view[span] = piece

    def gaps(self) -> dict[str, Array]:
        """Returns a writable array over each output's place in the buffer."""
        return {
            name: np.ndarray(output.shape, NUMPY_DTYPES[output.dtype], self.view, span.start)
            for name, (span, output) in self.layout.gaps.items()
        }
