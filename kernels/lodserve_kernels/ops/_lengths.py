"""The lengths of sequences, from offsets or from an input."""

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import Offsets

LENGTH_DTYPES = ("int64", "int32")


def lengths_of(offsets: Offsets) -> Offsets:
    return offsets[1:] - offsets[:-1]


def greatest(lengths: Array) -> int:
    """At least 0. On a short array, `argmax` takes a tenth of the time of `max`."""
    return max(lengths.item(lengths.argmax()), 0) if lengths.size else 0


def checked_lengths(name: str, given: Array, padded_name: str, padded: Array) -> Offsets:
    """A flat copy of `given`, which says how much of each entry of `padded` is data."""
    count, most = padded.shape[:2]
    if given.shape not in ((count,), (count, 1)):
        raise InvalidArgumentError(
            f"{name} has shape {list(given.shape)}, but needs one length for each entry of "
            f"{padded_name}: [{count}] or [{count}, 1]"
        )
    lengths = given.reshape(-1).astype(np.int64)
    # As unsigned numbers, negative lengths are too long as well.
    unsigned = lengths.view(np.uint64)
    if greatest(unsigned) > most:
        at = (unsigned > most).argmax()
        raise InvalidArgumentError(
            f"{name}[{at}] = {lengths[at]}, but must be from 0 to dimension 1 of "
            f"{padded_name} ({most})"
        )
    return lengths
