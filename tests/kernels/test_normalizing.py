"""log_softmax and l2_normalize."""

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError
from support.memory import guarded, unaligned
from support.softmax import NON_FINITE, SHAPES, scores

pytestmark = pytest.mark.usefixtures("every_isa")


def spoiled(shape):
    x = scores(shape)
    rng = np.random.default_rng(1)
    x.flat[rng.integers(x.size, size=4)] = NON_FINITE
    x[0, :, 0] = -np.inf
    return x


def along_axis_1(op, x, **attrs):
    first, second = (
        run(op, {"X": move(x)}, {"axis": 1, **attrs})["Out"].data for move in (guarded, unaligned)
    )
    np.testing.assert_array_equal(first, second)
    return first


@np.errstate(invalid="ignore")
def test_log_softmax_equals_the_reference():
    for shape in SHAPES:
        for x in (scores(shape, 0.1), scores(shape, 500), spoiled(shape)):
            shifted = x.astype(np.float64) - x.max(1, keepdims=True)
            want = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
            np.testing.assert_allclose(along_axis_1("log_softmax", x), want, 3e-7, 1e-6)


@np.errstate(invalid="ignore")
@pytest.mark.parametrize("epsilon", [1e-12, 0.0, 2.0])
def test_l2_normalize_equals_the_reference(epsilon):
    for shape in SHAPES:
        sizes = [1, 1, 1, 0, 1e-42, 1e-22, 1e-13, 1e19, 5e37]
        scales = np.random.default_rng(0).choice(sizes, (shape[0], 1, shape[2]))
        for x in (scores(shape, scales), spoiled(shape)):
            norms = np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)
            want = np.where(norms == 0, 0, x / np.maximum(norms, epsilon))
            got = along_axis_1("l2_normalize", x, epsilon=epsilon)
            np.testing.assert_allclose(got, want, 1e-6, 1e-44)


@pytest.mark.parametrize("op", ["log_softmax", "l2_normalize"])
def test_lod_is_kept_and_empty_tensors_take_no_work(op):
    lod = [[0, 2], [0, 1, 3]]
    out = run(op, {"X": Tensor(scores((3, 2)), lod)})["Out"]
    assert [level.tolist() for level in out.lod] == lod
    for shape in [(0, 2**28, 2**28), (2**28, 0, 2**28), (2**28, 2**28, 0)]:
        assert run(op, {"X": np.empty(shape, np.float32)}, {"axis": 1})["Out"].data.shape == shape


def test_a_negative_epsilon_is_refused():
    with pytest.raises(InvalidArgumentError, match=r"epsilon = -1\.0, but must be at least 0"):
        run("l2_normalize", {"X": [1.0]}, {"epsilon": -1.0})
