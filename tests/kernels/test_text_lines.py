"""`turn_lines` and `text_lines`."""

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError


def line(x, y, width=80):
    return np.array([[x, y], [x + width, y], [x + width, y + 10], [x, y + 10]], np.float32)


def turned(corners):
    return np.roll(corners, 2, axis=-2)


def lines(corners, text, confidence, lod=None):
    inputs = {"Corners": Tensor(np.float32(corners), lod), "Text": list(text)}
    return run("text_lines", inputs | {"Confidence": confidence})


@pytest.mark.parametrize("degrees", [0, 15, -40, 90, 180])
def test_the_order_follows_the_page(every_isa, degrees):
    page = np.array([line(0, 2), line(100, 0), line(0, 12, 200), line(20, 24, 30), line(90, 27)])
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    page, order = np.float32(page @ [[cos, sin], [-sin, cos]]), [3, 1, 4, 0, 2]
    out = lines(page[order], "dbeac", 1 - np.array(order) / 16)
    assert "".join(out["Text"].data) == "abcde"
    np.testing.assert_array_equal(out["Corners"].data, page)
    rows = np.column_stack([np.zeros(5), 1 - np.arange(5) / 16, page.min(1), page.max(1)])
    np.testing.assert_array_equal(out["Out"].data, rows)


def test_blank_unsure_and_worse_readings_are_dropped():
    a, b = line(0, 0), line(0, 20)
    corners = [a, a, a, a + np.inf, a, turned(a), b, turned(b), b]
    confidence = [1, 0.4, np.nan, 1, 0.9, 0.6, 0.7, 0.8, 0.5]
    out = lines(corners, " abcdefgh", confidence, [[0, 1, 4], [0, 4, 6, 8, 9]])
    assert out["Text"].data.tolist() == ["d", "g", "h"]
    assert [level.tolist() for level in out["Out"].lod] == [[0, 1, 4], [0, 0, 1, 2, 3]]


def test_a_page_turns_as_one_and_a_line_that_disagrees_is_repeated():
    c = [line(0, 20 * at) for at in range(7)]
    down = np.array([0.001, 0.95, 0.8, 1, 0.3, 0.05, np.nan])
    inputs = {"Corners": Tensor(np.array(c), [[0, 3, 3, 7]]), "Direction": np.c_[1 - down, down]}
    out = run("turn_lines", inputs, {"threshold": 0.9})["Out"]
    assert out.lod[0].tolist() == [0, 4, 4, 9]
    upright = [c[0], c[1], turned(c[1]), c[2]]
    upside_down = [turned(c[3]), turned(c[4]), turned(c[5]), c[5], turned(c[6])]
    np.testing.assert_array_equal(out.data, upright + upside_down)


def test_other_counts_are_refused():
    with pytest.raises(InvalidArgumentError, match=r"\[K, 4, 2\], \[K\] and \[K\]"):
        lines([line(0, 0)], "ab", [1.0])
    with pytest.raises(InvalidArgumentError, match=r"\[K, 4, 2\] and \[K, 2\]"):
        run("turn_lines", {"Corners": line(0, 0)[None], "Direction": [[1.0]]})
