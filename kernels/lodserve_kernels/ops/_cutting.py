"""For a `finish` that cuts buffers down to the rows that a kernel has filled."""

from lodserve_proto.dtypes import Array

_SMALL_BYTES = 4096


def first_rows(buffer: Array, count: int) -> Array:
    """Copies the rows of a large buffer, since a view keeps the whole of it alive."""
    if count == len(buffer):
        return buffer
    return buffer[:count] if buffer.nbytes <= _SMALL_BYTES else buffer[:count].copy()
