"""Pipelines that `init` writes for Ultralytics' exports, and the comparison of their results.

The stored results are model-labelled: Ultralytics gave them for the stand-ins in the workloads.
"""

import numpy as np
from click.testing import CliRunner

from lodserve_server.cli import main
from support.detect import PHOTOS
from support.masks import bitmaps

SCORE, PIXELS, IOU = 0.003, 1.5, 0.99


def init(*words, fails=False):
    result = CliRunner().invoke(main, ["init", *map(str, words)], catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    return result.output


def stored(workloads, task):
    """The classes' names, and each photo's results by key."""
    with np.load(workloads / f"yolo/{task}.npz") as file:
        stems = [name.removesuffix("jpg") for name in PHOTOS]
        results = [{k.removeprefix(s): file[k] for k in file if k.startswith(s)} for s in stems]
        return file["names"].tolist(), results


def compare_boxes(out, rows, wanted):
    np.testing.assert_allclose(out["Out"].data[rows, 2:], wanted, atol=PIXELS, rtol=0)


def compare_corners(out, rows, wanted):
    np.testing.assert_allclose(out["Corners"].data[rows], wanted, atol=PIXELS, rtol=0)
    compare_boxes(out, rows, np.hstack([wanted.min(1), wanted.max(1)]))


def compare_keypoints(out, rows, wanted):
    points = out["Keypoints"].data[rows]
    np.testing.assert_allclose(points[..., :2], wanted[..., :2], atol=PIXELS, rtol=0)
    np.testing.assert_allclose(points[..., 2], wanted[..., 2], atol=SCORE, rtol=0)


def compare_masks(out, rows, wanted):
    by_image = out["Masks"].lod[0]
    np.testing.assert_array_equal(by_image, out["Out"].lod[0])
    image = np.searchsorted(by_image, rows[0], "right") - 1
    masks = bitmaps(out["Masks"], image, out["SourceSize"].data[image])[rows - by_image[image]]
    for mask, other in zip(masks, wanted, strict=True):
        assert np.count_nonzero(mask & other) >= IOU * np.count_nonzero(mask | other) > 0


# By the key of a stored result. Each gets our outputs, and our row for each stored one.
COMPARISONS = {
    "boxes": compare_boxes,
    "corners": compare_corners,
    "keypoints": compare_keypoints,
    "masks": compare_masks,
}


def compare(out, image, wanted, names):
    """Holds one image of a call's outputs to its stored results."""
    if "probabilities" in wanted:
        best = np.argsort(-wanted["probabilities"], kind="stable")[:5]
        classes, scores = out["Classes"].data[image], out["Scores"].data[image]
        np.testing.assert_allclose(scores, wanted["probabilities"][best], atol=SCORE, rtol=0)
        np.testing.assert_allclose(scores, wanted["probabilities"][classes], atol=SCORE, rtol=0)
        assert out["Labels"].data[image].tolist() == [names[each] for each in classes]
        return
    start, stop = out["Out"].lod[-1][image : image + 2]
    found = out["Out"].data[start:stop]
    assert len(found) == len(wanted["scores"]) > 0
    assert (np.diff(found[:, 1]) <= 0).all()
    # Rows with equal scores may come in any order, so each stored row takes the nearest of ours.
    corners = wanted.get("corners")
    boxes = wanted["boxes"] if corners is None else np.hstack([corners.min(1), corners.max(1)])
    theirs = np.column_stack([wanted["classes"], wanted["scores"], boxes])
    distances = abs(theirs[:, None] - found) / [0.001, SCORE, *[PIXELS] * 4]
    rows = start + distances.max(2).argmin(1)
    assert sorted(rows) == list(range(start, stop))
    assert out["Out"].data[rows, 0].tolist() == wanted["classes"].tolist()
    np.testing.assert_allclose(out["Out"].data[rows, 1], wanted["scores"], atol=SCORE, rtol=0)
    assert out["Labels"].data[rows].tolist() == [names[int(each)] for each in wanted["classes"]]
    for key in wanted.keys() - {"classes", "scores"}:
        COMPARISONS[key](out, rows, wanted[key])


# A made-up export with an input of 32 by 64, for tests that build their own models.
NAMES = ["crate", "hard hat", "0, no"]
METADATA = {
    "author": "Ultralytics",
    "task": "detect",
    "imgsz": [32, 64],
    "names": dict(enumerate(NAMES)),
}
# The first frame is halved, the second is padded at its sides, and the third fits as it is.
FRAMES = [np.zeros((*size, 3), np.uint8) for size in ((64, 128), (32, 48), (32, 64))]
# A row is x1, y1, x2, y2, score and class. NMS drops the third, and the threshold the fourth.
_ROWS = np.array(
    [
        [40, 4, 60, 12, 0.5, 1],
        [4, 8, 24, 28, 0.875, 2],
        [5, 8, 25, 28, 0.75, 2],
        [30, 20, 36, 26, 0.125, 0],
    ]
)


def _points(values):
    """Each row's keypoints are its corners, with a score if they have three values."""
    corners = _ROWS[:, :4].reshape(-1, 2, 2)
    return np.concatenate([corners, np.full((4, 2, 1), 0.75)], 2)[..., :values].reshape(4, -1)


def dense_head(point_values=0):
    scores = np.where(np.arange(3) == _ROWS[:, 5:], 1, 0.75) * _ROWS[:, 4:5]
    boxes = [(_ROWS[:, :2] + _ROWS[:, 2:4]) / 2, _ROWS[:, 2:4] - _ROWS[:, :2]]
    return np.pad(np.hstack([*boxes, scores, _points(point_values)]).T, [(0, 0), (38, 0)])


def finished_rows(point_values=0):
    return np.pad(np.hstack([_ROWS, _points(point_values)])[[0, 1, 3]], [(0, 17), (0, 0)])


def assert_found(out, point_values=0):
    """`out` is the result for `FRAMES`."""
    boxes = [[8, 16, 48, 56], [80, 8, 120, 24], [0, 8, 16, 28], [32, 4, 48, 12]]
    boxes = np.array([*boxes, [4, 8, 24, 28], [40, 4, 60, 12]])
    assert out["Out"].lod[0].tolist() == [0, 2, 4, 6]
    assert out["Out"].data[:, :2].tolist() == [[2, 0.875], [1, 0.5]] * 3
    assert out["Labels"].data.tolist() == [NAMES[2], NAMES[1]] * 3
    np.testing.assert_allclose(out["Out"].data[:, 2:], boxes, atol=1e-3)
    if point_values:
        points = out["Keypoints"].data
        np.testing.assert_allclose(points[..., :2], boxes.reshape(-1, 2, 2), atol=1e-3)
        assert (points[..., 2] == (0.75 if point_values == 3 else 1)).all()
