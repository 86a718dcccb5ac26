from itertools import groupby

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError
from support.golden import assert_same
from support.memory import guarded


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("merge", [True, False])
def test_both_forms_equal_the_reference(dtype, merge):
    rng = np.random.default_rng(0)
    attrs = {"blank": 1, "merge_repeated": merge, "padding_value": -9}
    for lengths in ([], [0, 0], [0, 30, 1, 1, 1, 0, 12, 0]):
        paths = rng.integers(-1, 3, (len(lengths), 30)).astype(dtype)
        valid = np.arange(30) < np.array(lengths)[:, None]
        want = np.full_like(paths, -9)
        for row, path, length in zip(want, paths, lengths, strict=True):
            tokens = [token for token, _ in groupby(path[:length])] if merge else path[:length]
            labels = [token for token in tokens if token != 1]
            row[: len(labels)] = labels
        kept = want != -9

        got = run("ctc_align", {"Input": guarded(paths), "InputLength": lengths}, attrs)
        assert_same(got["Output"], Tensor(want))
        assert_same(got["OutputLength"], Tensor(kept.sum(1, dtype, keepdims=True)))
        ragged = Tensor.from_lengths(guarded(paths[valid][:, None]), lengths)
        got = run("ctc_align", {"Input": ragged}, attrs)
        assert_same(got["Output"], Tensor.from_lengths(want[kept][:, None], kept.sum(1)))


def test_nothing_left_gives_no_rows():
    out = run("ctc_align", {"Input": Tensor([[0], [0]], [[0, 1, 2]])})["Output"]
    assert_same(out, Tensor(np.empty((0, 1), np.int64), [[0, 0, 0]]))


def test_a_long_run_merges_into_one_token():
    out = run("ctc_align", {"Input": Tensor(np.full(140_000, 5), [[0, 140_000]])})["Output"]
    assert_same(out, Tensor([5], [[0, 1]]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"Input": [[1, 2]], "InputLength": [[3]]}, "InputLength[0] = 3, but must be from 0"),
        ({"Input": [[1, 2]]}, "exactly one of"),
        ({"Input": Tensor([1], [[0, 1]]), "InputLength": [1]}, "exactly one of"),
        ({"Input": Tensor([[1, 2]], [[0, 1]])}, "Input has shape [1, 2]"),
        ({"Input": [1], "InputLength": [1]}, "Input has shape [1]"),
        ({"Input": np.int32([[1]]), "InputLength": [1]}, "padding_value = 2147483648"),
    ],
)
def test_bad_input_is_refused(inputs, message):
    with pytest.raises(InvalidArgumentError) as refusal:
        run("ctc_align", inputs, {"padding_value": 2**31})
    assert message in str(refusal.value)
