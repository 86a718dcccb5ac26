"""Joins tensors along their outermost level."""

from collections.abc import Sequence

import numpy as np

from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    lod = tuple(
        offsets_of(np.concatenate([np.diff(level) for level in levels]))
        for levels in zip(*(part.lod for part in parts), strict=True)
    )
    return trusted_tensor(np.concatenate([part.data for part in parts]), lod)
