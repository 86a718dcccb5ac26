import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError
from support.memory import guarded, unaligned
from support.softmax import NON_FINITE, assert_is_softmax, scores
from support.workers import run_on_workers

pytestmark = pytest.mark.usefixtures("every_isa")

# (size, inner) that reach every path at every vector width.
PLANES = [(size, 1) for size in (1, 2, 3, 4, 7, 8, 13, 37, 101, 531)]
PLANES += [(1, 5), (2, 2), (5, 3), (3, 11), (70, 2), (90, 3), (33, 7), (5, 17), (19, 150)]


def softmax(x, axis=-1):
    return run("softmax", {"X": x}, {"axis": axis})["Out"].data


def check_everywhere(x):
    out = softmax(guarded(x), 1)
    assert_is_softmax(out, x, 1)
    for moved in (guarded(x, at_end=False), unaligned(x)):
        assert softmax(moved, 1).tobytes() == out.tobytes()


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.sampled_from([0.1, 3, 40, 1e30]))
def test_every_axis_equals_the_reference(shape, scale):
    x = guarded(scores(shape, scale))
    for axis in range(x.ndim):
        out = softmax(x, axis)
        assert_is_softmax(out, x, axis)
        np.testing.assert_array_equal(softmax(x, axis - x.ndim), out)


def test_every_row_length():
    for size in [*range(1, 70), *range(125, 132), *range(254, 324)]:
        x = scores((70 if size < 20 else 1 + size % (19 if size < 70 else 3), size), seed=size)
        check_everywhere(x)


def test_every_inner_size():
    for inner in [*range(2, 20), 31, 32, 33, 63, 64, 65, 129]:
        for outer, size in [(67, 2), (3, 7), (1, 64), (2, 65 + inner % 16)]:
            x = scores((outer, size, inner), seed=inner)
            check_everywhere(x)


@pytest.mark.parametrize("inner", [1, 3, 16])
def test_a_long_sum_does_not_drift(inner):
    # Equal terms round the same way each time, which is the worst case for a running sum.
    x = np.full((150_000 // inner, inner), -0.3, np.float32)
    x[0] = 0
    assert_is_softmax(softmax(x, 0), x, 0)


def test_the_whole_range_of_exp():
    gaps = np.linspace(-110, 0, 20_001, dtype=np.float32)
    out = softmax(np.stack([gaps, np.zeros_like(gaps)], 1))
    want = 1 / (1 + np.exp(-gaps.astype(np.float64)))
    np.testing.assert_allclose(out[:, 0], want, rtol=6e-7, atol=np.finfo(np.float32).tiny)


def test_the_largest_floats_do_not_overflow():
    top = np.finfo(np.float32).max
    out = softmax(np.array([[top, -top], [top, top], [-top, -top]]))
    assert out.tolist() == [[1, 0], [0.5, 0.5], [0.5, 0.5]]


@pytest.mark.parametrize(("size", "inner"), PLANES)
def test_non_finite_values_stay_in_their_slice(size, inner):
    x = scores((27, size, inner))
    rng = np.random.default_rng(1)
    for plane, value in zip(x[1::2], NON_FINITE * 3, strict=False):
        plane[rng.choice([0, size // 2, size - 1]), rng.integers(inner)] = value
    x[0, :, -1] = x[-1, :, 0] = -np.inf
    x[2, 1:] = x[4, :-1] = -np.inf
    x.view(np.uint32)[6, -1, 0] = 0x7F800001  # A signalling NaN.
    assert_is_softmax(softmax(guarded(x), 1), x, 1)


@pytest.mark.parametrize(("size", "inner"), PLANES)
def test_a_batch_has_the_bits_of_its_items(size, inner):
    x = scores((21, size, inner))
    np.testing.assert_array_equal(softmax(x, 1), [softmax(item, 0) for item in x])


@pytest.mark.parametrize(
    "shape",
    [(14_000, 5, 1), (1900, 37, 1), (35, 2001, 1), (4500, 5, 3), (1, 5, 14_001), (1, 260, 270)],
)
def test_a_split_job_has_the_same_bits(shape):
    x = scores(shape)
    alone = softmax(x, 1)
    assert_is_softmax(alone, x, 1)
    shared = run_on_workers(3, "softmax", {"X": x}, {"axis": 1})
    np.testing.assert_array_equal(shared["Out"].data, alone)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("shape", [(0, 2**28, 2**28), (2**28, 0, 2**28), (2**28, 2**28, 0)])
def test_an_empty_tensor_takes_no_work(shape, axis):
    assert softmax(np.empty(shape, np.float32), axis).shape == shape


def test_lod_is_kept():
    lod = [[0, 2], [0, 1, 3]]
    out = run("softmax", {"X": Tensor(scores((3, 2)), lod)})["Out"]
    assert [level.tolist() for level in out.lod] == lod


@pytest.mark.parametrize(
    ("shape", "axis", "message"),
    [
        ((2, 3), 2, "axis = 2, but must be from -2 to 1 for X of shape [2, 3]"),
        ((2, 3), -3, "axis = -3, but must be from -2 to 1"),
        ((0,), 1, "axis = 1, but must be from -1 to 0"),
        ((), -1, "X has rank 0"),
        ((1,) * 7, -1, "X has rank 7"),
    ],
)
def test_a_bad_request_is_refused(shape, axis, message):
    with pytest.raises(InvalidArgumentError, match=r"^softmax: ") as refusal:
        softmax(np.zeros(shape), axis)
    assert message in str(refusal.value)
