from itertools import permutations

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError
from support.golden import assert_same
from support.memory import guarded


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_equals_numpy(dtype):
    rng = np.random.default_rng(0)
    shapes = [(), (5,), (2, 0, 3), (37, 41, 3), (3, 67, 147), (17, 19, 2), (2, 1, 18, 4)]
    cases = [(shape, axis) for shape in shapes for axis in permutations(range(len(shape)))]
    cases += [(rng.integers(1, 4, 8), rng.permutation(8)) for _ in range(10)]
    cases += [((300, 517), (-1, -2))]
    for shape, axis in cases:
        x = guarded(rng.integers(0, 256, shape).astype(dtype))
        got = run("transpose", {"X": x}, {"axis": list(map(int, axis))})["Out"].data
        assert got.dtype == dtype
        assert np.array_equal(got, x.transpose(axis)), (shape, axis)


def test_text_moves_and_lod_stays_with_dimension_0():
    x = Tensor([[["a", "b"]], [["c", ""]]], [[0, 0, 2]])
    for axis, lod in (([0, 2, 1], x.lod), ([-3, 2, 1], x.lod), ([2, 1, 0], ())):
        got = run("transpose", {"X": x}, {"axis": axis})["Out"]
        assert_same(got, Tensor(x.data.transpose(axis), lod))


@pytest.mark.parametrize("axis", [[], [0], [0, 0], [0, 2], [1, -4], [0, 1, 2]])
def test_anything_but_a_permutation_is_refused(axis):
    with pytest.raises(InvalidArgumentError, match="each of the 2 dimensions of X once"):
        run("transpose", {"X": [[1]]}, {"axis": axis})
