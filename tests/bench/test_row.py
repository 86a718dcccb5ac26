import numpy as np
import pytest

from bench import peers
from bench.row import Disagreement, Row


def crop_against(answer):
    attrs = {"offsets": [1], "shape": [2]}
    return Row("crop", "", {"X": np.float32([1, 2, 3])}, attrs, peers=[peers.numpy(lambda: answer)])


def test_a_peer_that_agrees_is_timed():
    sides = crop_against(np.float32([2, 3])).checked_sides()
    assert [column for column, _ in sides] == ["lodserve", "NumPy"]


@pytest.mark.parametrize("answer", [np.float32([2, 3.01]), np.float32([[2, 3]]), []])
def test_a_peer_that_disagrees_is_not(answer):
    with pytest.raises(Disagreement, match="NumPy"):
        crop_against(answer).checked_sides()
