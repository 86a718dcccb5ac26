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


def sequence_softmax(x, lengths):
    return run("sequence_softmax", {"X": Tensor.from_lengths(x, lengths)})["Out"]


def check(x, lengths):
    out = sequence_softmax(x, lengths)
    assert out.data.shape == x.shape
    for got, given_scores in zip(
        out.sequences(), Tensor.from_lengths(x, lengths).sequences(), strict=True
    ):
        assert_is_softmax(got, given_scores, 0)


@given(
    st.lists(st.integers(0, 5) | st.integers(0, 300), max_size=30),
    st.sampled_from([(), (1,)]),
    st.sampled_from([0.1, 3, 200]),
    st.booleans(),
)
def test_equals_the_reference(lengths, width, scale, at_end):
    check(guarded(scores((sum(lengths), *width), scale), at_end=at_end), lengths)


def test_every_length():
    lengths = np.random.default_rng(0).permutation(330)
    check(unaligned(scores(lengths.sum())), lengths)


@pytest.mark.parametrize("at_end", [False, True])
def test_a_lone_sequence_is_not_read_past(at_end):
    for length in range(35):
        check(guarded(scores(length), at_end=at_end), [length])


@pytest.mark.parametrize("value", NON_FINITE)
def test_non_finite_values_stay_in_their_sequence(value):
    sequences = []
    for length in (1, 2, 3, 5, 9, 16, 17, 50, 301):
        for spoilt in (0, -1, slice(None)):
            sequences += [scores(length), scores(length)]
            sequences[-1][spoilt] = value
    check(np.concatenate(sequences), [len(sequence) for sequence in sequences])


def test_a_batch_has_the_bits_of_its_sequences():
    lengths = [*np.random.default_rng(0).integers(0, 40, 150), 100, 300]
    x = Tensor.from_lengths(scores(sum(lengths)), lengths)
    singles = [sequence_softmax(part, [len(part)]).data for part in x.sequences()]
    np.testing.assert_array_equal(sequence_softmax(x.data, lengths).data, np.concatenate(singles))


def test_a_split_job_has_the_same_bits():
    # Parts start every 65,536 rows: here at empty sequences, and inside a long one.
    lengths = [65_530, 6, 0, 0, 7, 70_000, *np.random.default_rng(0).integers(0, 400, 40), 0]
    x = scores(sum(lengths))
    check(x, lengths)
    shared = run_on_workers(3, "sequence_softmax", {"X": Tensor.from_lengths(x, lengths)})
    np.testing.assert_array_equal(shared["Out"].data, sequence_softmax(x, lengths).data)


def test_the_last_level_groups_and_all_levels_are_kept():
    lod = [[0, 2], [0, 1, 4], [0, 2, 2, 6, 7]]
    out = run("sequence_softmax", {"X": Tensor(np.zeros(7), lod)})["Out"]
    assert out.data.tolist() == [0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 1]
    assert [level.tolist() for level in out.lod] == lod


@pytest.mark.parametrize(
    ("shape", "lod", "message"),
    [
        ((2, 1), [], "X has no LoD"),
        ((2, 3), [[0, 2]], "X has shape [2, 3], but must have one score per row"),
        ((2, 0), [[0, 2]], "X has shape [2, 0]"),
        ((2, 1, 1), [[0, 2]], "X has rank 3"),
    ],
)
def test_a_bad_request_is_refused(shape, lod, message):
    with pytest.raises(InvalidArgumentError, match=r"^sequence_softmax: ") as refusal:
        run("sequence_softmax", {"X": Tensor(np.zeros(shape), lod)})
    assert message in str(refusal.value)
