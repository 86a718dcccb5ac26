"""The float64 reference for softmax, and inputs that try it."""

import numpy as np

NON_FINITE = [-np.inf, np.inf, np.nan, -np.nan]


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
