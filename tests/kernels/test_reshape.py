import math

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError
from support.golden import assert_same


@pytest.mark.parametrize("dtype", ["int16", "S", "U"])
@pytest.mark.parametrize(
    ("before", "shape", "after", "keeps_lod"),
    [
        ((2, 3, 4), [0, -1], (2, 12), True),
        ((2, 3, 4), [-1, 12], (2, 12), True),
        ((2, 3, 4), [-1, 0, 2], (4, 3, 2), False),
        ((2, 3, 4), [24], (24,), False),
        ((0, 3, 4), [0, -1], (0, 12), True),
        ((0, 3, 4), [-1, 6], (0, 6), True),
        ((1, 1), [], (), False),
    ],
)
def test_the_elements_keep_their_order(before, shape, after, keeps_lod, dtype):
    x = Tensor(np.arange(math.prod(before)).reshape(before).astype(dtype), [[0, 0, before[0]]])
    got = run("reshape", {"X": x}, {"shape": shape})["Out"]
    assert (got.data.shape, got.data.dtype) == (after, x.data.dtype)
    assert_same(got, Tensor(x.data.reshape(after), x.lod if keeps_lod else ()))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([4, -1], "hold the 6 elements"),
        ([2**62, 4], "hold the 6 elements"),
        ([-1, -1], "at most one -1"),
        ([6, 1, 0], "a 0 only where"),
        ([-2, 3], "at least -1"),
        ([6, *[1] * 8], "at most 8 entries"),
    ],
)
def test_a_bad_shape_is_refused(shape, message):
    with pytest.raises(InvalidArgumentError, match=message):
        run("reshape", {"X": np.zeros((2, 3))}, {"shape": shape})
