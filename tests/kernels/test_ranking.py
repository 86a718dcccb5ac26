"""arg_max, top_k_v2, sequence_top_k and ctc_greedy_decode."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support.memory import guarded
from support.softmax import SHAPES, scores
from support.workers import run_on_workers

pytestmark = pytest.mark.usefixtures("every_isa")

SIGNALLING_NAN = np.uint32(0x7F800001).view(np.float32)
ODD = np.array([np.nan, -np.nan, SIGNALLING_NAN, -np.inf, np.inf, 0, -0.0, 1e-45], np.float32)


@cache
def variants(shape):
    """Distinct values; ties with a few odd values; only odd values; only NaN and -inf."""
    rng = np.random.default_rng(0)
    tied = scores(shape).round()
    tied.flat[rng.integers(tied.size, size=len(ODD))] = ODD
    arrays = scores(shape), tied, rng.choice(ODD, shape), rng.choice(ODD[:4], shape)
    return [guarded(x, at_end=index != 1) for index, x in enumerate(arrays)]


def best_first(x, axis, largest):
    is_nan = np.isnan(x)
    numbers = np.where(is_nan, 0, x)
    return np.lexsort((-numbers, ~is_nan) if largest else (numbers, is_nan), axis)


@cache
def orders(shape, largest):
    return [best_first(x, 1, largest) for x in variants(shape)]


def levels(tensor):
    return [level.tolist() for level in tensor.lod]


@pytest.mark.parametrize(("dtype", "name"), [(2, "int32"), (-1, "int64")])
def test_arg_max_finds_the_first_largest_number(dtype, name):
    for shape in SHAPES:
        for x in variants(shape):
            want = (x == np.where(np.isnan(x), -np.inf, x).max(1, keepdims=True)).argmax(1)
            got = run("arg_max", {"X": x}, {"axis": 1, "dtype": dtype})["Out"].data
            assert_array_equal(got, want.astype(name), strict=True)


def test_arg_max_sees_every_position_and_gives_0_for_all_nan():
    x = np.eye(531, 530, dtype=np.float32)
    x[-1] = np.nan
    assert run("arg_max", {"X": x}, {"axis": -1})["Out"].data.tolist() == [*range(530), 0]


def test_arg_max_of_everything_can_keep_its_dimensions():
    attrs = {"axis": 0, "flatten": True, "keepdims": True}
    assert run("arg_max", {"X": [[1.0, 2.0], [4.0, 3.0]]}, attrs)["Out"].data.tolist() == [[2]]


@pytest.mark.parametrize("largest", [True, False])
def test_top_k_is_the_start_of_a_stable_sort(largest):
    for shape in SHAPES:
        for x, order in zip(variants(shape), orders(shape, largest), strict=True):
            for k in {min(k, shape[1]) for k in (1, 2, 8, 9, 450)}:
                attrs = {"k": k, "axis": 1, "largest": largest, "sorted": False}
                out = run("top_k_v2", {"X": x}, attrs)
                assert np.array_equal(out["Indices"].data, order[:, :k]), (shape, k)
                assert out["Out"].data.tobytes() == np.take_along_axis(x, order[:, :k], 1).tobytes()


@pytest.mark.parametrize(("axis", "lod"), [(1, [[0, 1, 3]]), (0, []), (-2, [])])
def test_top_k_keeps_the_lod_unless_it_cuts_rows(axis, lod):
    out = run("top_k_v2", {"X": Tensor(scores((3, 2)), [[0, 1, 3]])}, {"axis": axis})
    assert levels(out["Out"]) == levels(out["Indices"]) == lod


@pytest.mark.parametrize("op", ["arg_max", "top_k_v2", "l2_normalize"])
def test_workers_give_the_same_result_and_empty_tensors_take_no_work(op):
    x, attrs = scores((3, 300, 77)), {"axis": 1}
    shared = run_on_workers(3, op, {"X": x}, attrs)
    assert_array_equal(shared["Out"].data, run(op, {"X": x}, attrs)["Out"].data)
    for shape in [(0, 3, 2**50), (2**50, 3, 0)]:
        assert run(op, {"X": np.empty(shape, np.float32)}, attrs)["Out"].data.size == 0


LENGTHS = st.lists(st.sampled_from([0, 0, 1, 2, 5, 17, 70]), max_size=5)


@given(LENGTHS, st.sampled_from([1, 3, 2**63 - 1]), st.booleans(), st.sampled_from([(), (1,)]))
def test_sequence_top_k_sorts_each_sequence(lengths, k, largest, tail):
    x = guarded(variants((1000,))[1][: sum(lengths)].reshape(-1, *tail))
    outer, offsets = [0, 0, len(lengths)], np.cumsum([0, *lengths])
    out = run("sequence_top_k", {"X": Tensor(x, [outer, offsets])}, {"k": k, "largest": largest})
    kept = np.cumsum([0, *(min(k, length) for length in lengths)]).tolist()
    assert levels(out["Out"]) == levels(out["Indices"]) == [outer, kept]
    assert out["Out"].data.shape == out["Indices"].data.shape == (kept[-1], *tail)
    for (start, end), (first, last) in zip(pairwise(offsets), pairwise(kept), strict=True):
        order = best_first(x[start:end].ravel(), 0, largest)[:k]
        assert_array_equal(out["Indices"].data[first:last].ravel(), order)
        assert_array_equal(out["Out"].data[first:last], x[start:end][order])


def assert_decodes(out, sequences, outer, blank, from_logits):
    tokens, chances, means, offsets = [], [], [], [0]
    for x in sequences:
        best, top = x.argmax(1), x.max(1).astype(np.float64)
        chance = 1 / np.exp(x - top[:, None]).sum(1) if from_logits else top
        kept = (best != blank) & (np.diff(best, prepend=-1) != 0)
        tokens += best[kept].tolist()
        chances += chance[kept].tolist()
        means.append(chance[kept].mean() if kept.any() else 0)
        offsets.append(len(tokens))
    assert out["Out"].data.tolist() == [[token] for token in tokens]
    assert_allclose(out["Scores"].data, np.reshape(chances, (-1, 1)), 2e-6)
    assert_allclose(out["Confidence"].data, means, 2e-6, 1e-7)
    assert levels(out["Out"]) == levels(out["Scores"]) == [*outer, offsets]
    assert levels(out["Confidence"]) == outer


@given(LENGTHS, st.sampled_from([1, 3, 37, 1100]), st.booleans(), st.booleans(), st.booleans())
def test_ctc_decodes_every_layout_alike(lengths, classes, last_is_blank, from_logits, nested):
    x = scores((len(lengths), max(lengths, default=0), classes))
    x[..., [0, classes // 2, -1]] += 9  # For repeats and blanks.
    attrs = {"blank": (classes - 1) * last_is_blank, "from_logits": from_logits}
    outer = [[0, 0, len(lengths)]] * nested
    cut = [steps[:length] for steps, length in zip(x, lengths, strict=True)]
    rows = guarded(np.concatenate([np.empty((0, classes), np.float32), *cut]))
    padded = Tensor(guarded(x), outer)
    for inputs, sequences in [
        ({"X": padded}, x),
        ({"X": padded, "Length": np.array(lengths, np.int64)}, cut),
        ({"X": Tensor(rows, [*outer, np.cumsum([0, *lengths])])}, cut),
    ]:
        assert_decodes(run("ctc_greedy_decode", inputs, attrs), sequences, outer, **attrs)


def test_ctc_follows_arg_max_and_softmax_on_non_finite_logits():
    x = [[[-np.inf, 0, 0]], [[np.nan, 0, 1]], [[0, np.inf, 0]], [[np.nan] * 3]]
    out = run("ctc_greedy_decode", {"X": x})
    assert out["Out"].data.tolist() == [[1], [2], [1]]
    assert_array_equal(out["Confidence"].data, [0.5, np.nan, np.nan, 0])


def test_ctc_reads_a_real_line(workloads):
    with np.load(workloads / "ocr_logits.npz") as ocr:
        logits, charset, text = ocr["Logits"], ocr["Charset"], ocr["Text"].item()
    out = run("ctc_greedy_decode", {"X": logits})
    assert "".join(charset[out["Out"].data.ravel()]) == text
    assert_decodes(out, logits, [], 0, True)


def test_an_empty_batch_cannot_claim_a_huge_result():
    with pytest.raises(TooLargeError, match="output Confidence"):
        run("ctc_greedy_decode", {"X": np.empty((2**50, 0, 2), np.float32)})
    with pytest.raises(TooLargeError, match="2147483648 values to rank"):
        run("top_k_v2", {"X": np.empty((0, 2**31), np.float32)})


BATCH, ROWS = np.zeros((2, 3, 4)), Tensor(np.zeros((3, 4)), [[0, 3]])


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("arg_max", {"X": np.zeros((2, 0))}, {"axis": 1}, "axis 1 must hold a value"),
        ("arg_max", {"X": BATCH}, {"axis": 3}, "axis = 3, but must be from -3 to 2"),
        ("arg_max", {"X": BATCH}, {"axis": 0, "dtype": 5}, "dtype = 5, but must be one of"),
        ("top_k_v2", {"X": BATCH}, {"k": 5}, "k = 5, but must be at most the size of axis -1"),
        ("top_k_v2", {"X": BATCH}, {"k": 0}, "k = 0, but must be at least 1"),
        ("sequence_top_k", {"X": ROWS}, {}, "one score per row"),
        ("sequence_top_k", {"X": [1.0]}, {}, "X has no LoD"),
        ("ctc_greedy_decode", {"X": BATCH}, {"blank": 4}, "blank = 4, but must be below"),
        ("ctc_greedy_decode", {"X": ROWS.data}, {}, "and no LoD"),
        ("ctc_greedy_decode", {"X": Tensor(BATCH, [[0, 1, 2]] * 8)}, {}, "8 LoD levels"),
        ("ctc_greedy_decode", {"X": ROWS, "Length": [3]}, {}, "must be left out"),
        ("ctc_greedy_decode", {"X": BATCH, "Length": [3]}, {}, "Length has shape [1]"),
        ("ctc_greedy_decode", {"X": BATCH, "Length": [3, 4]}, {}, "Length[1] = 4"),
        ("ctc_greedy_decode", {"X": BATCH, "Length": [[-1], [0]]}, {}, "Length[0] = -1"),
    ],
)
def test_a_bad_request_is_refused(op, inputs, attrs, message):
    with pytest.raises(InvalidArgumentError, match=f"^{op}: ") as refusal:
        run(op, inputs, attrs)
    assert message in str(refusal.value)
