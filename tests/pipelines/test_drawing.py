"""What `--draw` and `watch --save` put on a picture, and `call`'s table."""

import shutil

import numpy as np
import pytest
from PIL import Image

from lodserve import Result, Tensor
from lodserve_server.cli.detections import lines_beyond_table, print_detections
from lodserve_server.cli.drawing import draw

DIAMOND = [[100, 40], [160, 100], [100, 160], [40, 100]]


def result(box=(40, 40, 160, 160), **outputs):
    tensors = {slot: t if isinstance(t, Tensor) else Tensor(t) for slot, t in outputs.items()}
    return Result(Out=Tensor(np.float32([[0, 0.9, *box]]), [[0, 1]]), **tensors)


def drawn(result, is_text=False):
    picture = Image.new("RGB", (200, 200))
    draw(picture, result.detections()[0], is_text=is_text)
    return np.asarray(picture).max(axis=2)


def masks(runs):
    return Tensor(np.int32(runs), [[0, 1], [0, len(runs)]])


def test_a_mask_tints_exactly_its_pixels():
    changed = drawn(result(Masks=masks([[60, 50, 53], [62, 70, 71]]))) != drawn(result())
    assert np.argwhere(changed).tolist() == [[60, 50], [60, 51], [60, 52], [62, 70]]


def test_corners_replace_the_upright_box():
    picture = drawn(result(Corners=np.float32([DIAMOND])))
    assert picture[130, 130] > 200
    assert picture[160, 160] == picture[100, 100] == 0


@pytest.mark.parametrize(
    ("count", "score", "limb"), [(17, 1, True), (17, 0.1, False), (8, 1, False)]
)
def test_only_sure_points_of_coco_are_joined(count, score, limb):
    points = np.zeros((1, count, 3), np.float32)
    points[0, 5], points[0, 7] = (60, 100, 1), (140, 100, score)  # The left shoulder and elbow.
    picture = drawn(result(Keypoints=points))
    assert (picture[100, [60, 100, 140]] > 0).tolist() == [True, limb, score == 1]
    assert not picture[:10, :10].any()


def test_only_a_confirmed_track_shows_its_id():
    plain = drawn(result())
    assert np.array_equal(drawn(result(TrackIds=[-1])), plain)
    assert np.count_nonzero(drawn(result(TrackIds=[123]))[:39]) > np.count_nonzero(plain[:39])


def test_text_is_written_along_its_line():
    corners = np.float32([[20, 80], [180, 80], [180, 120], [20, 120]])
    upright = drawn(result(Text=["Hi"], Corners=[corners.tolist()]), True)
    turned = drawn(result(Text=["Hi"], Corners=[np.roll(corners, 2, 0).tolist()]), True)
    assert upright[85:115, 25:60].min() < 50 < upright[85:115, 100:175].min()
    assert turned[85:115, 140:175].min() < 50 < turned[85:115, 25:100].min()
    assert not upright[:75].any()


@pytest.mark.skipif(not shutil.which("fc-match"), reason="the system has no fontconfig")
def test_other_alphabets_get_a_font_that_has_them():
    assert not np.array_equal(drawn(result(Labels=["да"])), drawn(result(Labels=["он"])))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30, 0, 700])
@pytest.mark.parametrize("is_text", [False, True])
def test_odd_coordinates_are_drawn_or_left_out(value, is_text):
    odd = {
        "Corners": np.float32([[*DIAMOND[:1], [value, 100], [value, value], [0, value]]]),
        "Keypoints": np.float32([[[value, value, 1]] * 17]),
        "Masks": masks([[-1, 0, 5], [199, -9, 2**31 - 1], [900, 0, 1], [5, 9, 2]]),
        "Labels": ["a\n\0"],
    }
    assert drawn(result(**odd), is_text)[199].all()
    drawn(result((value, value, 9, 9)), is_text)


def test_the_table_has_ids_and_leaves_other_outputs_to_be_printed(capsys):
    tracked = result(Labels=["cat"], TrackIds=[12], CropLabels=["tabby"], Masks=masks([[1, 2, 9]]))
    print_detections("a.jpg", tracked.detections()[0], is_text=False)
    _, head, row = map(str.split, capsys.readouterr().out.splitlines())
    assert (head[-3:], row[0], row[-2:]) == (["Track", "Mask", "pixels"], "cat", ["12", "7"])
    assert list(lines_beyond_table(tracked)) == ["CropLabels: string [1]", "  ['tabby']"]
    page = result(Text=["a"], Confidence=[0.9], Keypoints=np.zeros((1, 68, 3), np.float32))
    assert list(lines_beyond_table(page)) == [
        "Keypoints: float32 [1, 68, 3]; --json prints its values"
    ]
