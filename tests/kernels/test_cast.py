import math
from functools import cache

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.dtypes import NUMERIC
from support.golden import assert_same
from support.memory import guarded

pytestmark = pytest.mark.usefixtures("every_isa")


def cast(x, dtype):
    return run("cast", {"X": x}, {"out_dtype": dtype})["Out"].data


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, x + x), np.nextafter(x, x - x)])


@cache
@np.errstate(all="ignore")
def samples(dtype):
    """Each dtype's limits with their neighbours, and random bits: more than a block in all."""
    powers = [sign * 2**bits for sign in (1, -1) for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)]
    if np.dtype(dtype).kind == "f":
        edges = with_neighbours(np.array([*powers, 0, 0.5, -2.5, np.inf, -np.inf, np.nan], dtype))
    else:
        edges = np.uint64([(power + step) % 2**64 for power in powers for step in (-1, 0, 1)])
    noise = np.random.default_rng(0).integers(0, 2**64, 500, np.uint64)
    noise = noise % 2 == 0 if dtype == "bool" else noise.view(dtype)[:500]
    return np.concatenate([edges.astype(dtype), noise, edges.astype(dtype)])


@cache
@np.errstate(all="ignore")
def reference(source, target):
    x = samples(source)
    if x.dtype.kind != "f" or np.dtype(target).kind not in "iu":
        return x.astype(target)
    least, most = np.iinfo(target).min, np.iinfo(target).max
    clamped = [0 if math.isnan(v) else int(min(max(v, least), most)) for v in x.tolist()]
    return np.array(clamped, target)


@pytest.mark.parametrize("source", NUMERIC)
def test_every_pair_of_dtypes(source):
    x = guarded(samples(source))
    for target in NUMERIC:
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(cast(x, target), reference(source, target), strict=True)


@np.errstate(all="ignore")
def test_every_float16_and_every_tie_between_two():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(cast(halves, "float32"), halves.astype(np.float32))
    steps = np.append(halves[:0x7C00].astype(np.float64), 2**16)
    for dtype in (np.float32, np.float64):
        x = with_neighbours(((steps[1:] + steps[:-1]) / -2).astype(dtype))
        assert cast(x, "float16").tobytes() == x.astype(np.float16).tobytes()


def test_any_byte_but_zero_is_true():
    assert cast(np.uint8([0, 1, 2, 255]).view(bool), "int32").tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("rows", [0, 2])
def test_shape_and_lod_stay(rows):
    x = Tensor(np.ones((rows, 3), np.uint8), [[0, 0, rows]])
    got = run("cast", {"X": x}, {"out_dtype": "float32"})["Out"]
    assert_same(got, Tensor(x.data.astype(np.float32), x.lod))
