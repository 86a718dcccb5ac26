import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.dtypes import NUMERIC
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support.memory import guarded
from support.workers import run_on_workers

BILINEAR, NEAREST = BOTH = ("bilinear_interp_v2", "nearest_interp_v2")


def resize(op, x, **attrs):
    return run(op, {"X": x}, attrs)["Out"].data


def reference(op, x, attrs):
    axes = (2, 3) if attrs["data_layout"] == "NCHW" else (1, 2)
    old, corners = [x.shape[axis] for axis in axes], attrs["align_corners"]
    scale = np.float32(attrs.get("scale", [0, 0]))
    new = (np.float32(old) * scale).astype(int) if scale[0] else (attrs["out_h"], attrs["out_w"])
    if list(new) == old:
        return x
    for axis, size, count, factor in zip(axes, old, new, scale, strict=True):
        if count == 1 or corners:
            step = np.float32((size - 1) / (count - 1) if count > 1 else 0)
        else:
            step = 1 / factor if factor else np.float32(size / count)
        shift = np.float32(0.5 * (op == BILINEAR and not corners and attrs["align_mode"] == 0))
        at = np.float64(step * (np.arange(count, dtype=np.float32) + shift) - shift)
        if op == NEAREST:
            x = x.take((at + 0.5 * corners).astype(int), axis, mode="clip")
        else:
            weights = np.maximum(0, 1 - abs(at.clip(0, size - 1) - np.arange(size)[:, None]))
            x = (x.swapaxes(axis, -1) @ weights).swapaxes(axis, -1)
    return x


def cases(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        height, out_h = rng.choice([1, 2, 5, 11], 2).tolist()
        width, out_w = rng.choice([1, 3, 8, 17, 32, 45, 100], 2).tolist()
        channels = rng.choice([1, 2, 3, 3, 4, 16, 19])
        attrs = {"align_corners": bool(rng.integers(2)), "align_mode": int(rng.integers(2))}
        if rng.random() < 0.3:
            attrs["scale"] = [(out_h + rng.random() / 2 + 0.1) / height, (out_w + 0.4) / width]
        else:
            attrs |= {"out_h": out_h, "out_w": out_w}
        if rng.integers(3):
            yield rng, (2, height, width, channels), attrs | {"data_layout": "NHWC"}
        else:
            yield rng, (2, 2, height, width), attrs | {"data_layout": "NCHW"}


@pytest.mark.usefixtures("every_isa")
class TestAgainstTheReference:
    def test_bilinear(self):
        for rng, shape, attrs in cases(1, 100):
            x = guarded(rng.standard_normal(shape, np.float32), at_end=rng.integers(2))
            want = reference(BILINEAR, x, attrs)
            np.testing.assert_allclose(resize(BILINEAR, x, **attrs), want, atol=2e-6)

    def test_nearest_moves_the_bits_of_every_dtype(self):
        for index, (rng, shape, attrs) in enumerate(cases(2, 200)):
            dtype = np.dtype(NUMERIC[index % len(NUMERIC)])
            x = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
            got = resize(NEAREST, guarded(x, at_end=rng.integers(2)), **attrs)
            want = reference(NEAREST, x, attrs)
            assert (got.dtype, got.shape, got.tobytes()) == (dtype, want.shape, want.tobytes())


@pytest.mark.parametrize(("op", "row"), [(BILINEAR, [0, 2, 4]), (NEAREST, [0, 4, 4])])
def test_the_method_is_the_operators_own(op, row):
    for attrs in ({}, {"interp_method": "bilinear"}, {"interp_method": "nearest"}):
        out = resize(op, [[[[0.0, 4.0]]]], out_h=1, out_w=3, **attrs)
        assert out.ravel().tolist() == row


@pytest.mark.parametrize("op", BOTH)
class TestBoth:
    def test_out_size_wins_over_scale_and_scale_over_the_attributes(self, op):
        x, attrs = (
            Tensor(np.ones((1, 1, 2, 2)), [[0, 1]]),
            {"scale": [2, 3], "out_h": 9, "out_w": 9},
        )
        assert resize(op, x, **attrs).shape == (1, 1, 4, 6)
        out = run(op, {"X": x, "OutSize": [3, 5]}, attrs)["Out"]
        assert (out.data.shape, out.lod) == ((1, 1, 3, 5), ())

    def test_a_step_beyond_the_image_is_clamped(self, op):
        attrs = {"scale": [1e-300, 1e-300], "align_corners": False}
        out = run(op, {"X": guarded(np.float32([[[[1, 2]]]])), "OutSize": [1, 3]}, attrs)
        assert out["Out"].data.ravel().tolist() == [1, 2, 2]

    def test_an_unchanged_size_copies(self, op):
        x = np.float32([[[[1, np.inf], [np.nan, 4]]]])
        np.testing.assert_array_equal(resize(op, x, scale=[1.2, 1.2], align_corners=False), x)

    @pytest.mark.parametrize("out_h", [90, 300])
    def test_on_workers(self, op, out_h):
        x = np.random.default_rng(3).random((1, 3, 100, 20), np.float32)
        attrs = {"out_h": out_h, "out_w": 300, "align_corners": True, "data_layout": "NCHW"}
        got = run_on_workers(3, op, {"X": x}, attrs)["Out"].data
        np.testing.assert_allclose(got, reference(op, x, attrs), atol=1e-6)

    def test_empty_inputs(self, op):
        x = np.empty((0, 3, 2**20, 2**30), np.float32)
        assert resize(op, x, out_h=2, out_w=2**40).shape == (0, 3, 2, 2**40)
        x = np.empty((2**40, 3, 3, 0), np.float32)
        assert resize(op, x, out_h=2, out_w=2, data_layout="NHWC").shape == (2**40, 2, 2, 0)

    @pytest.mark.parametrize(
        ("inputs", "attrs", "message"),
        [
            ({}, {}, "missing size"),
            ({}, {"out_h": 3}, r"from out_h and out_w is \[3, 0\]"),
            ({}, {"scale": [0.1, 1.0]}, r"from scale = \[0.1, 1.0\] is \[0, 2\]"),
            ({}, {"scale": [2.0]}, "must be two factors"),
            ({}, {"scale": [np.inf, 1.0]}, "must be two factors"),
            ({"OutSize": [1, 2, 3]}, {}, "OutSize has 3 entries"),
            ({"OutSize": [1, -2]}, {}, r"from OutSize is \[1, -2\]"),
            ({"X": np.ones((1, 1, 0, 2))}, {"out_h": 1, "out_w": 1}, r"X has shape \[1, 1, 0, 2\]"),
        ],
    )
    def test_bad_sizes_are_refused(self, op, inputs, attrs, message):
        with pytest.raises(InvalidArgumentError, match=message):
            run(op, {"X": np.ones((1, 1, 2, 2))} | inputs, attrs)

    def test_a_huge_output_is_refused(self, op):
        with pytest.raises(TooLargeError, match="output Out"):
            resize(op, np.ones((1, 1, 2, 2)), scale=[2e9, 2e9])
