import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lodserve_kernels import run
from lodserve_proto.dtypes import NUMERIC
from lodserve_proto.errors import InvalidArgumentError
from support.memory import guarded
from support.workers import run_on_workers


@st.composite
def windows(draw):
    shape = draw(st.lists(st.integers(0, 5), min_size=1, max_size=6))
    whole_or_part = [
        st.just([0, size]) | st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted)
        for size in shape
    ]
    return shape, [slice(*draw(bounds)) for bounds in whole_or_part]


@pytest.mark.usefixtures("every_isa")
@given(windows(), st.sampled_from(NUMERIC))
def test_equals_slicing(window, dtype):
    shape, slices = window
    x = guarded(np.random.default_rng(0).integers(0, 100, shape).astype(dtype))
    attrs = {"offsets": [s.start for s in slices], "shape": [s.stop - s.start for s in slices]}
    np.testing.assert_array_equal(
        run("crop", {"X": x}, attrs)["Out"].data, x[tuple(slices)], strict=True
    )


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 8, 16, 500])
def test_a_split_crop_equals_slicing(columns):
    x = np.random.default_rng(0).integers(0, 255, (3, 90_000 // columns, columns + 9), np.uint8)
    x = np.tile(x, (4, 1, 1))
    out = run_on_workers(3, "crop", {"X": x}, {"offsets": [1, 5, 7], "shape": [-1, -1, columns]})
    np.testing.assert_array_equal(out["Out"].data, x[1:, 5:, 7 : 7 + columns])


@pytest.mark.parametrize(
    ("extra", "attrs", "message"),
    [
        (
            {},
            {"offsets": [0, 4], "shape": [1, 8]},
            "offsets[1] + shape[1] = 12 exceeds dimension 1 of X (10)",
        ),
        (
            {},
            {"offsets": [0, 11], "shape": [1, -1]},
            "offsets[1] = 11 exceeds dimension 1 of X (10)",
        ),
        ({}, {"offsets": [0, 2**63 - 1], "shape": [1, 2**63 - 1]}, "exceeds dimension 1"),
        ({}, {"offsets": [-1, 0], "shape": [1, 1]}, "offsets[0] = -1, but must be at least 0"),
        ({}, {"offsets": [0, 0], "shape": [-2, 1]}, "shape[0] = -2, but must be at least -1"),
        ({}, {"offsets": [0], "shape": [1, 1]}, "offsets has 1 entries"),
        ({}, {"offsets": [0, 0], "shape": [1, 1, 1]}, "shape has 3 entries"),
        ({}, {"offsets": [0, 0]}, "missing attribute shape"),
        ({}, {"shape": [1, 1]}, "exactly one of"),
        ({"Offsets": [0, 0]}, {"offsets": [0, 0], "shape": [1, 1]}, "exactly one of"),
        ({"Offsets": [0, -3]}, {"shape": [1, 1]}, "Offsets[1] = -3"),
        ({"Y": np.zeros((3, 1))}, {"offsets": [0, 0]}, "offsets[0] + Y.shape[0] = 3 exceeds"),
    ],
)
def test_a_bad_window_is_refused(extra, attrs, message):
    with pytest.raises(InvalidArgumentError, match=r"^crop: ") as refusal:
        run("crop", {"X": np.zeros((2, 10)), **extra}, attrs)
    assert message in str(refusal.value)


def test_text_is_cropped_too():
    out = run("crop", {"X": [b"a", b"b\0", b""]}, {"offsets": [1], "shape": [-1]})["Out"]
    assert out.data.tolist() == [b"b\0", b""]
