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
