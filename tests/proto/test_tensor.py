import pickle
import subprocess
import sys

import numpy as np
import pytest

from lodserve import InvalidArgumentError, Tensor


def levels(tensor):
    return [level.tolist() for level in tensor.lod]


def test_sequences_survive_joining():
    sequences = [[], [[1, 2], [3, 4]], [], [[5, 6]], []]
    tensor = Tensor.from_sequences(sequences)
    assert levels(tensor) == [[0, 0, 2, 2, 3, 3]]
    assert tensor.data.dtype == np.int64
    assert [rows.tolist() for rows in tensor.sequences()] == sequences


def test_joining_tensors_with_a_lod_adds_a_level():
    first, second = Tensor.from_sequences([[1], [2, 3]]), Tensor.from_sequences([[4]])
    assert levels(Tensor.from_sequences([first, second])) == [[0, 2, 3], [0, 1, 3, 4]]


@pytest.mark.parametrize(
    ("lengths", "want"),
    [([3, 0, 2], [[0, 3, 3, 5]]), (np.array([5]), [[0, 5]]), ([[2], [1, 4]], [[0, 2], [0, 1, 5]])],
)
def test_lengths_become_offsets(lengths, want):
    assert levels(Tensor.from_lengths(np.zeros(5), lengths)) == want


def test_the_lod_is_a_read_only_copy_and_the_data_is_shared():
    data, offsets = np.zeros(3), np.array([0, 3])
    tensor = Tensor(data, [offsets])
    offsets[1] = 99
    assert levels(tensor) == [[0, 3]]
    assert not tensor.lod[0].flags.writeable
    assert np.asarray(tensor) is data
    assert levels(pickle.loads(pickle.dumps(tensor))) == [[0, 3]]


def test_bytes_keep_their_trailing_zeros():
    assert Tensor([b"a\0\0", b""]).data.tolist() == [b"a\0\0", b""]


@pytest.mark.parametrize(
    ("lod", "message"),
    [
        ([np.empty(0, "i4,f4")], "level 0"),
        ([[3, 2]], r"look like lengths, and a LoD holds offsets: \[0, 3, 5\]"),
        ([[0, 3, 2]], "look like lengths"),
        ([[1, 5]], "starts at 1, but must start at 0$"),
        ([[0, 4, 2, 5]], "falls from 4 to 2"),
        ([[0, 3, 6]], r"ends at 6, but must end at the number of rows \(5\)"),
        ([[0, 5], [0, 3, 5]], r"level 0 ends at 5.*sequences in level 1 \(2\)"),
        ([[]], "is empty"),
        ([0, 3, 5], "list of levels"),
        ([[0, 2.5, 5]], "list of integers"),
        (5, "must be a list"),
    ],
)
def test_a_broken_lod_is_refused(lod, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Tensor(np.zeros(5), lod)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], [3]], "from_sequences"),
        (np.zeros(2, complex), "complex128 is not supported"),
        (["a", b"b"], "all bytes or all strings"),
        ([1, None], "must be all numbers"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Tensor(data)


@pytest.mark.parametrize(
    ("package", "unwanted"),
    [
        ("lodserve_kernels", ["grpc", "google.protobuf"]),
        ("lodserve", ["lodserve_kernels"]),
        ("lodserve_server.server", ["rich", "onnxruntime", "PIL"]),
    ],
)
def test_a_package_loads_only_what_it_needs(package, unwanted):
    check = f"import sys, {package}; assert not {set(unwanted)} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_lengths_that_do_not_add_up_are_called_lengths():
    with pytest.raises(InvalidArgumentError, match=r"lengths add up to 2, .* rows \(3\)$"):
        Tensor.from_lengths([1, 2, 3], [1, 1])
