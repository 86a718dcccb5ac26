"""No conversion on the way in changes an answer: a call is right, or refused by name."""

import numpy as np
import pytest

from lodserve import InvalidArgumentError
from lodserve_kernels import Tensor, run
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.dtypes import FLOATS, INTEGERS, NUMERIC
from lodserve_proto.tensor import as_tensors

SMALL = np.random.default_rng(0).integers(0, 9, (12, 7))
OFFSETS = [0, 0, 5, 6, 12, 12]
# Each keeps the order and the differences of SMALL, and float32 would round them all to a tie.
SHIFTED = {
    "float64": SMALL + 1e12,
    "int32": (SMALL + 2**31 - 9).astype(np.int32),
    "int64": SMALL + (2**63 - 9),
    "negative": SMALL - 2**62,
    "uint64": SMALL.astype(np.uint64) + np.uint64(2**64 - 9),
}
# These keep only the order.
SQUEEZED = {"near one": 1 + SMALL * 1e-12, "tiny": SMALL * 1e-60, "below zero": (SMALL - 8) * 1e-60}


def ragged(x):
    return Tensor(x, [OFFSETS])


def column(x):
    return Tensor(x.reshape(-1), [np.multiply(OFFSETS, 7)])


def each(value, change):
    return [change(tensor) for tensor in value] if isinstance(value, list) else change(value)


def numeric_inputs(signature):
    return [s for s in signature.example.inputs if signature.inputs[s].dtypes != ("string",)]


def example_in(name, slot, dtype, shift=0):
    """The operator's example, with whole numbers of `dtype` in one slot."""
    inputs = as_tensors(OPERATORS[name].signature.example.inputs)

    def change(tensor):
        whole = np.ceil(abs(tensor.data.astype(float))).clip(0, 100).astype(dtype)
        return Tensor(whole + np.array(shift, dtype) if shift else whole, tensor.lod)

    return inputs | {slot: each(inputs[slot], change)}


@pytest.mark.parametrize("name", OPERATORS)
def test_equal_numbers_give_equal_answers_in_every_dtype(name):
    signature = OPERATORS[name].signature
    attrs = signature.example.attrs
    for slot in numeric_inputs(signature):
        usual = "float32" if "float32" in signature.inputs[slot].dtypes else "uint8"
        want = run(name, example_in(name, slot, usual), attrs)
        for dtype in (*INTEGERS, *FLOATS):
            if dtype in FLOATS and usual == "uint8":
                with pytest.raises(InvalidArgumentError, match=f"{slot} has dtype {dtype}"):
                    run(name, example_in(name, slot, dtype), attrs)
                continue
            for key, got in run(name, example_in(name, slot, dtype), attrs).items():
                np.testing.assert_array_equal(got.data, want[key].data, f"{slot} as {dtype}")


@pytest.mark.parametrize("name", OPERATORS)
def test_a_value_out_of_range_is_kept_or_refused(name):
    signature = OPERATORS[name].signature
    for slot in numeric_inputs(signature):
        dtypes = signature.inputs[slot].dtypes
        dtype, shift = ("float64", 1e300) if "float32" in dtypes else ("uint64", 2**63 + 1)
        inputs = example_in(name, slot, dtype, shift)
        if dtype not in dtypes:
            with pytest.raises(InvalidArgumentError, match=f"{slot} holds .* out of range"):
                run(name, inputs, signature.example.attrs)
        elif slot == "X" and name != "cast":
            out = next(iter(run(name, inputs, signature.example.attrs).values())).data
            assert (out.dtype, out.max()) == (np.float64, 1e300)


@pytest.mark.parametrize("name", OPERATORS)
def test_float64_gives_what_float32_gives_where_rounding_is_harmless(name):
    signature = OPERATORS[name].signature
    inputs, attrs = as_tensors(signature.example.inputs), signature.example.attrs
    floats = [slot for slot in inputs if signature.inputs[slot].dtypes == ("float32",)]

    def answer(dtype):
        def change(tensor):
            return Tensor((tensor.data * 1.01).astype(dtype), tensor.lod)

        return run(name, inputs | {slot: each(inputs[slot], change) for slot in floats}, attrs)

    want = answer(np.float32)
    for _ in range(3):  # A kept plan must not take over.
        for key, got in answer(np.float64).items():
            assert got.data.dtype == want[key].data.dtype
            if got.data.dtype == object:
                assert got.data.tolist() == want[key].data.tolist()
            else:
                np.testing.assert_allclose(got.data, want[key].data, rtol=2e-7)


@pytest.mark.parametrize("x", (SHIFTED | SQUEEZED).values(), ids=SHIFTED | SQUEEZED)
@pytest.mark.parametrize(
    ("name", "form", "attrs", "output"),
    [
        ("arg_max", Tensor, {"axis": 0}, "Out"),
        ("arg_max", Tensor, {"axis": -1}, "Out"),
        ("arg_max", Tensor, {"axis": 0, "flatten": True}, "Out"),
        ("top_k", Tensor, {"k": 1}, "Indices"),
        ("top_k", Tensor, {"k": 5, "axis": 0}, "Indices"),
        ("top_k", Tensor, {"k": 7, "largest": False}, "Indices"),
        ("sequence_top_k", column, {"k": 9}, "Indices"),
        ("sequence_top_k", column, {"k": 3, "largest": False}, "Indices"),
        ("sequence_pool", ragged, {"pooltype": "MAX"}, "MaxIndex"),
        ("ctc_greedy_decode", ragged, {}, "Out"),
        ("ctc_greedy_decode", ragged, {"from_logits": False}, "Out"),
    ],
)
def test_rounding_makes_no_ties(name, form, attrs, output, x):
    if x.dtype.kind != "f" and output != "Out":
        with pytest.raises(InvalidArgumentError, match=r"X holds -?\d+, which the float32 result"):
            run(name, {"X": form(x)}, attrs)
        return
    variants = [(x, SMALL.astype(np.float32))]
    if x.dtype.kind == "f":
        variants.append(tuple(np.where(SMALL == 3, np.nan, values) for values in variants[0]))
    for wide, exact in variants:
        got, want = (run(name, {"X": form(values)}, attrs)[output] for values in (wide, exact))
        np.testing.assert_array_equal(got.data, want.data, strict=True)


@pytest.mark.parametrize("x", SHIFTED.values(), ids=SHIFTED)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("softmax", Tensor),
        ("log_softmax", Tensor),
        ("sequence_softmax", column),
        ("ctc_greedy_decode", ragged),
    ],
)
def test_large_logits_keep_their_differences(name, form, x):
    want = run(name, {"X": form(SMALL)})
    for key, got in run(name, {"X": form(x)}).items():
        np.testing.assert_allclose(got.data, want[key].data, rtol=1e-6)


@pytest.mark.parametrize(
    ("pooltype", "x", "want"),
    [
        ("SUM", [1e12 + 4, 0.0, 0.0, -1e12], 4),
        ("AVERAGE", [2**62 + 4, 0, 0, -(2**62)], 1),
        ("SQRT", [1e12 + 4, 0.0, 0.0, -1e12], 2),
        ("FIRST", [0.1, 0.2, 0.3, 0.4], np.float32(0.1)),
        ("LAST", [0.1, 0.2, 0.3, 0.4], np.float32(0.4)),
    ],
)
def test_pooling_adds_before_it_rounds(pooltype, x, want):
    attrs = {"pooltype": pooltype, "pad_value": -7}
    out = run("sequence_pool", {"X": Tensor(x, [[0, 0, 4, 4]])}, attrs)["Out"]
    assert out.data.tolist() == [-7, want, -7]


def test_tiny_vectors_keep_their_direction():
    out = run("l2_normalize", {"X": [[3e-200, -4e-200], [0, 0]]}, {"epsilon": 0})["Out"]
    np.testing.assert_allclose(out.data, [[0.6, -0.8], [0, 0]], rtol=1e-6)


APART = np.arange(7.0)[None, :, None] * 2 + [0, 0, 1, 1]
LIMITS = {"nms_top_k": -1, "keep_top_k": 20, "background_label": -1}


@pytest.mark.parametrize("name", ["matrix_nms", "multiclass_nms"])
@pytest.mark.parametrize("threshold", [0, 5.5])
def test_detections_keep_their_order_and_their_threshold(name, threshold):
    def detect(scale, shift):
        inputs = {"BBoxes": APART, "Scores": SMALL[None] * scale + shift}
        return run(name, inputs, LIMITS | {"score_threshold": threshold * scale + shift})

    got, want = detect(1e-12, 0.5), detect(1, 0)
    np.testing.assert_array_equal(got["Index"].data, want["Index"].data)
    np.testing.assert_array_equal(got["Out"].data[:, 0], want["Out"].data[:, 0])
    np.testing.assert_allclose(got["Out"].data[:, 1], 0.5, rtol=2e-6)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        (
            "matrix_nms",
            {"BBoxes": APART + 1e8, "Scores": SMALL[None]},
            LIMITS | {"score_threshold": 0},
            "BBoxes has sides of at most 1, and rounding",
        ),
        (
            "multiclass_nms",
            {"BBoxes": APART, "Scores": 1 - np.arange(7000).reshape(1, -1, 7) * 1e-14},
            LIMITS | {"score_threshold": 0},
            "Scores has more values near",
        ),
        (
            "box_coder",
            {"PriorBox": APART[0] + 1e8, "TargetBox": APART[0]},
            {},
            "PriorBox has sides",
        ),
        ("sequence_pool", {"X": ragged(SMALL)}, {"pad_value": 1e300}, "pad_value = 1e.300"),
        ("softmax", {"X": [True]}, {}, "X has dtype bool"),
        ("reshape", {"X": [2**53 + 1, 0.5]}, {"shape": [2]}, "holds 9007199254740993, which no"),
        ("reshape", {"X": [2**63 + 1, -1]}, {"shape": [2]}, "holds 9223372036854775809, which no"),
    ],
)
def test_what_cannot_be_kept_is_refused(name, inputs, attrs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        run(name, inputs, attrs)


def test_mixed_integers_stay_exact():
    for large in (2**53 + 1, 2**64 - 1):
        assert Tensor([[np.uint64(large)], [np.int64(1)]]).data.tolist() == [[large], [1]]
        assert Tensor([large, 1]).data.tolist() == [large, 1]
        assert Tensor(np.array([large, 1], object)).data.tolist() == [large, 1]
        assert Tensor.from_sequences([np.uint64([large]), [1]]).data.tolist() == [large, 1]
    assert Tensor([2**60, 0.5, 1e300]).data.tolist() == [2**60, 0.5, 1e300]


@pytest.mark.parametrize("dtype", NUMERIC)
def test_cast_rounds_only_once(dtype):
    # Through float64 or float32, each of these would first land on a tie and then round down.
    for x in (np.int64([2**60 + 2**36 + 1]), np.float64([1 + 2**-11 + 2**-40])):
        with np.errstate(over="ignore"):
            want = x.astype(dtype)
        got = run("cast", {"X": x}, {"out_dtype": dtype})["Out"].data
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_server_ranks_unrounded_values_too(client):
    for x in (SHIFTED["float64"], SMALL * 1e-60):
        for _ in range(3):
            best = client.run("top_k", {"X": x}, {"k": 2})
            assert best["Indices"].data[:, 0].tolist() == SMALL.argmax(1).tolist()
    crowded = {"BBoxes": APART, "Scores": 1 - np.arange(7000).reshape(1, -1, 7) * 1e-14}
    with pytest.raises(InvalidArgumentError, match="Scores has more values near"):
        client.run("matrix_nms", crowded, LIMITS | {"score_threshold": 0})
