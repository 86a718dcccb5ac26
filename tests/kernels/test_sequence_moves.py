"""The operators that rearrange the rows of sequences."""

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.dtypes import NUMERIC, TEXT
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support.golden import assert_same
from support.memory import guarded
from support.workers import run_on_workers

PAIR = Tensor([1, 2, 3], [[0, 2, 3]])
NESTED = Tensor([1, 2, 3], [[0, 2], [0, 2, 3]])


def values(rng, shape, dtype):
    numbers = rng.integers(0, 2 if dtype == "bool" else 100, shape)
    if dtype in TEXT:
        return numbers.astype("U" if dtype == "string" else "S").astype(object)
    return guarded(numbers.astype(dtype))


def ragged(rng, lengths, row, dtype):
    return Tensor.from_lengths(values(rng, (sum(lengths), *row), dtype), lengths)


def joined(parts, like):
    data = np.concatenate([like.data[:0], *parts])
    return Tensor.from_lengths(data, [len(part) for part in parts])


def check_every_move(rng, lengths, row, dtype):
    x = ragged(rng, lengths, row, dtype)
    parts, count = x.sequences(), len(lengths)
    assert_same(run("sequence_reverse", {"X": x})["Y"], joined([p[::-1] for p in parts], x))

    y = ragged(rng, rng.integers(0, 4, count), row, dtype)
    want = [np.concatenate([a, b, a]) for a, b in zip(parts, y.sequences(), strict=True)]
    assert_same(run("sequence_concat", {"X": [x, y, x]})["Out"], joined(want, x))

    want = [a for a, b in zip(parts, y.sequences(), strict=True) for _ in b]
    assert_same(run("sequence_expand", {"X": x, "Y": y})["Out"], joined(want, x))

    rows = values(rng, (count, *row), dtype)
    want = rows.repeat(np.array(lengths, int), 0)
    assert_same(run("sequence_expand", {"X": rows, "Y": x})["Out"], Tensor(want))
    assert_same(run("sequence_expand_as", {"X": rows, "Y": x})["Out"], Tensor(want, x.lod))

    longest = max(lengths, default=0)
    for pad_shape, length in (((1,), -1), (row or (1,), longest + 2)):
        pad = values(rng, pad_shape, dtype)
        want = np.empty((count, max(length, longest), *row), x.data.dtype)
        want[...] = pad
        for entry, part in zip(want, parts, strict=True):
            entry[: len(part)] = part
        padded = run("sequence_pad", {"X": x, "PadValue": pad}, {"padded_length": length})
        assert_same(padded["Out"], Tensor(want))
        assert padded["Length"].data.tolist() == list(lengths)
        back = run("sequence_unpad", {"X": padded["Out"], "Length": padded["Length"]})["Out"]
        assert_same(back, x if row else Tensor(x.data[:, None], x.lod))


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("dtype", [*NUMERIC, *TEXT])
def test_every_dtype_moves(dtype):
    rng = np.random.default_rng(0)
    for row in ((), (2, 3)):
        check_every_move(rng, [0, 70, 1, 0, 0, 9, 0], row, dtype)


@pytest.mark.parametrize("dtype", ["float32", "string"])
@pytest.mark.parametrize("row", [(4,), (0,)])
@pytest.mark.parametrize("lengths", [[], [0], [0, 0, 0], [2, 1]])
def test_empty_input_is_ordinary(lengths, row, dtype):
    check_every_move(np.random.default_rng(0), lengths, row, dtype)


@pytest.mark.parametrize("seed", range(3))
def test_sequences_are_split_between_parts(seed):
    rng = np.random.default_rng(seed)
    check_every_move(rng, [0, *rng.integers(0, 150, 4), 0, 3], (1001,), "int32")


def test_short_repeats_stay_in_their_part():
    lengths = np.random.default_rng(0).integers(0, 40, 8000)
    x = np.arange(8000, dtype=np.int32)
    inputs = {"X": x, "Y": Tensor.from_lengths(np.empty((lengths.sum(), 0)), lengths)}
    out = run_on_workers(3, "sequence_expand_as", inputs)["Out"]
    np.testing.assert_array_equal(out.data, x.repeat(lengths))


@pytest.mark.parametrize(
    ("dtype", "pad"),
    [
        *((dtype, pad) for dtype in NUMERIC for pad in (0, 1.0, True, [0, 1])),
        ("uint64", 2**64 - 1),
        ("int64", -(2**63)),
        ("float16", 0.1),
        ("float32", -np.inf),
        ("float32", np.nan),
    ],
)
def test_a_plain_pad_value_takes_the_dtype_of_x(dtype, pad):
    x = Tensor(np.ones((1, 2), dtype), [[0, 0, 1]])
    out = run("sequence_pad", {"X": x, "PadValue": pad})["Out"].data
    np.testing.assert_array_equal(out[0, 0], np.full(2, np.array(pad, dtype)), strict=True)


@pytest.mark.parametrize(
    ("dtype", "pad"),
    [
        ("uint8", -1),
        ("uint8", 256),
        ("bool", 2),
        ("int32", [0, 0.5, 1]),
        ("int32", np.nan),
        ("int32", np.inf),
        ("int64", 2.0**63),
        ("float16", 70000),
        ("float32", "a"),
    ],
)
def test_a_pad_value_that_x_cannot_hold_is_refused(dtype, pad):
    with pytest.raises(InvalidArgumentError, match=f"PadValue .*{dtype}"):
        run("sequence_pad", {"X": Tensor(np.ones((1, 3), dtype), [[0, 1]]), "PadValue": pad})


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize(("code", "dtype"), [(0, bool), (2, "i4"), (3, "i8"), (5, "f4")])
def test_a_mask_compares_positions_with_lengths(code, dtype):
    cases = [([[0, 3], [-2, 41]], -1), ([2**62, 70_000], 70_001), (2, -5), ([], -1), ([-1], -1)]
    for lengths, maxlen in cases:
        x = np.array(lengths, np.int64)
        want = np.arange(maxlen if maxlen > 0 else x.max(initial=0)) < x[..., None]
        got = run("sequence_mask", {"X": x}, {"maxlen": maxlen, "out_dtype": code})["Y"]
        assert_same(got, Tensor(want.astype(dtype)))


def claiming(rows):
    return Tensor(np.empty((rows, 0), np.uint8), [[0, rows]])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("pad", {"X": PAIR, "PadValue": 0}, {"padded_length": 2**63 - 1}),
        ("mask", {"X": [2**62]}, {"out_dtype": 0}),
        ("expand", {"X": claiming(0), "Y": claiming(2**50)}, {}),
        ("expand", {"X": claiming(2**44), "Y": claiming(2**20)}, {}),
        ("expand_as", {"X": [1], "Y": claiming(2**50)}, {}),
        ("expand_as", {"X": [bytes(2**20)], "Y": claiming(2**11)}, {}),
        ("concat", {"X": [claiming(2**62)] * 4}, {}),
    ],
)
def test_a_small_request_cannot_ask_for_gigabytes(op, inputs, attrs):
    with pytest.raises(TooLargeError):
        run(f"sequence_{op}", inputs, attrs)


def test_rows_without_elements_take_no_time():
    assert run("sequence_reverse", {"X": claiming(2**50)})["Y"].data.shape == (2**50, 0)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("pad", {"X": PAIR, "PadValue": 0}, {"padded_length": 1}, "sequence 0 of X has 2 rows"),
        ("pad", {"X": PAIR, "PadValue": [0, 0]}, {}, "PadValue has shape [2]"),
        ("unpad", {"X": [[1, 2]], "Length": [3]}, {}, "Length[0] = 3, but must be from 0 to"),
        ("unpad", {"X": [[1, 2]], "Length": [-1]}, {}, "Length[0] = -1"),
        ("unpad", {"X": [[1, 2]], "Length": [1, 1]}, {}, "Length has shape [2]"),
        ("mask", {"X": [1]}, {"maxlen": 0, "out_dtype": 0}, "maxlen = 0"),
        ("expand", {"X": PAIR, "Y": PAIR}, {"ref_level": 1}, "ref_level = 1"),
        ("expand", {"X": PAIR, "Y": NESTED}, {"ref_level": 0}, "X has 2 sequences"),
        ("expand_as", {"X": PAIR, "Y": PAIR}, {}, "X has 3 rows"),
        ("concat", {"X": [PAIR, NESTED]}, {}, "X[1] has 2 LoD levels"),
        ("concat", {"X": [PAIR]}, {}, "at least 2"),
        ("concat", {"X": [PAIR, Tensor([1], [[0, 1]])]}, {}, "X[1] has 1 sequences"),
        ("concat", {"X": [PAIR, Tensor([[1]], [[0, 1, 1]])]}, {}, "X[1] has rows of shape [1]"),
        ("concat", {"X": [PAIR, Tensor(["a"], [[0, 1, 1]])]}, {}, "X[1] has dtype string"),
    ],
)
def test_bad_input_is_refused(op, inputs, attrs, message):
    with pytest.raises(InvalidArgumentError) as refusal:
        run(f"sequence_{op}", inputs, attrs)
    assert message in str(refusal.value)
