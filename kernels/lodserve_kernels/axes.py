"""The view of a tensor that kernels along one axis take."""

import math

from lodserve_proto.errors import InvalidArgumentError


def split_at_axis(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """(outer, size, inner): the element counts before, along and after `axis` of input X."""
    rank = len(shape)
    if not -rank <= axis < rank:
        raise InvalidArgumentError(
            f"axis = {axis}, but must be from {-rank} to {rank - 1} for X of shape {list(shape)}"
        )
    axis %= rank
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
