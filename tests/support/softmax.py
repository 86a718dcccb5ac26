"""The float64 reference for softmax, and inputs that try it."""

import numpy as np

NON_FINITE = [-np.inf, np.inf, np.nan, -np.nan]

# (outer, size, inner) that reach every path along an axis at every vector width, and split jobs.
SHAPES = [(70, size, 1) for size in (1, 2, 3, 4, 7, 8, 13, 16, 17, 32, 33)]
SHAPES += [(5, size, 1) for size in (1, 31, 64, 101, 257, 531, 4099)]
SHAPES += [(9, 1, 5), (9, 2, 2), (9, 5, 3), (3, 3, 11), (2, 70, 2), (1, 90, 3), (3, 33, 7)]
SHAPES += [(3, 5, 17), (2, 19, 150), (1, 130, 16), (2300, 30, 1), (3, 300, 77)]


def scores(shape, scale=3.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def assert_is_softmax(got, x, axis=-1):
    assert (got.shape, got.dtype) == (x.shape, np.float32)
    with np.errstate(invalid="ignore"):
        shifted = x.astype(np.float64) - x.max(axis, keepdims=True, initial=-np.inf)
    want = np.exp(shifted)
    want /= want.sum(axis, keepdims=True)
    valid = ~np.isnan(want)
    assert (np.isnan(got) != valid).all()
    got, want, shifted = got[valid], want[valid], shifted[valid]
    assert (got[shifted == -np.inf] == 0).all()
    # Rounding x - max to float32 is itself a relative error in the power, of up to half an ulp.
    relative = 1e-6 + 2.0**-24 * np.minimum(-shifted, 100)
    excess = np.abs(got - want) / (relative * want + np.finfo(np.float32).tiny)
    assert excess.max(initial=0) <= 1, f"shape {x.shape}, axis {axis}"
