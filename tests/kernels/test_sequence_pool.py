import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from support.golden import assert_same
from support.memory import guarded

pytestmark = pytest.mark.usefixtures("every_isa")

REDUCTIONS = {
    "SUM": lambda x: x.sum(0),
    "AVERAGE": lambda x: x.mean(0),
    "SQRT": lambda x: x.sum(0) / np.sqrt(len(x)),
    "MAX": lambda x: x.max(0),
    "FIRST": lambda x: x[0],
    "LAST": lambda x: x[-1],
}


@pytest.mark.parametrize("pooltype", REDUCTIONS)
def test_equals_the_reference(pooltype):
    rng = np.random.default_rng(0)
    busy = [0, 1, 131, 0, 16, 7, 0]
    cases = [(busy, width) for width in (0, 1, 3, 16, 87, 1030)] + [([], 3), ([0, 0], 3)]
    cases += [([], 1), ([0, 0], 1), ([*range(40), 1100, 3], 1)]
    for lengths, width in cases:
        # Quarters add up exactly, and tie often.
        data = (rng.integers(-40, 40, (sum(lengths), width)) / 4).astype(np.float32)
        x = Tensor.from_lengths(guarded(data), [[len(lengths)], lengths])
        want, rows = np.full((len(lengths), width), -7.0), np.full((len(lengths), width), -1)
        for index, part in enumerate(x.sequences()):
            if len(part):
                want[index] = REDUCTIONS[pooltype](part.astype(np.float64))
                rows[index] = x.lod[1][index] + part.argmax(0)
        got = run("sequence_pool", {"X": x}, {"pooltype": pooltype, "pad_value": -7})
        assert_same(got.pop("Out"), Tensor(want.astype(np.float32), x.lod[:1]), rtol=1e-6)
        if pooltype == "MAX":
            assert_same(got.pop("MaxIndex"), Tensor(rows.astype(np.int32)))
        assert not got


@pytest.mark.parametrize("width", [1, 3, 64])
def test_nan_and_infinities(width):
    nan, inf = np.nan, np.inf
    columns = [[nan, 1, nan], [nan, nan], [nan, -inf, -inf], [1, inf, *[1] * 200]]
    x = Tensor.from_sequences([np.float32(c)[:, None].repeat(width, 1) for c in columns])
    best = run("sequence_pool", {"X": x}, {"pooltype": "MAX"})
    np.testing.assert_array_equal(best["Out"].data.T, [[1, nan, -inf, inf]] * width)
    np.testing.assert_array_equal(best["MaxIndex"].data.T, [[1, 3, 6, 9]] * width)
    sums = run("sequence_pool", {"X": x}, {"pooltype": "SUM"})["Out"].data
    np.testing.assert_array_equal(sums.T, [[nan, nan, nan, inf]] * width)


@pytest.mark.parametrize("width", [1, 2])
def test_a_long_average_does_not_drift(width):
    x = Tensor(np.full((300_000, width), 0.1, np.float32), [[0, 300_000]])
    np.testing.assert_allclose(run("sequence_pool", {"X": x})["Out"].data, 0.1, rtol=2e-6)
