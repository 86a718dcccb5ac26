import math

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_proto.errors import InvalidArgumentError
from support.memory import guarded
from support.pixels import noise

SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
STYLE = {"swap_rb": True, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}


def own_width(corners, height):
    top, right, bottom, left = np.hypot(*(corners - np.roll(corners, -1, 0)).T)
    return math.ceil(height * max(top, bottom) / max(left, right))


def warped(image, corners, height, width):
    """`[height, width, 3]`, by solving for the projection."""
    rows = [
        row
        for (u, v), (x, y) in zip(SQUARE, corners, strict=True)
        for row in ([u, v, 1, 0, 0, 0, -u * x, -v * x], [0, 0, 0, u, v, 1, -u * y, -v * y])
    ]
    matrix = np.append(np.linalg.solve(rows, corners.ravel()), 1).reshape(3, 3)
    v, u = np.indices((height, width)) + 0.5
    x, y, w = np.tensordot(matrix, [u / width, v / height, np.ones_like(u)], 1)
    weights = [
        np.maximum(0, 1 - abs(np.clip(at / w - 0.5, 0, size - 1)[..., None] - np.arange(size)))
        for at, size in zip((y, x), image.shape, strict=False)
    ]
    pixels = np.broadcast_to(np.atleast_3d(image)[..., :3], (*image.shape[:2], 3))
    return np.einsum("hwy,hwx,yxc->hwc", *weights, pixels, optimize=True)


def styled(pixels):
    return (pixels[..., ::-1] / 255 - STYLE["mean"]) / STYLE["std"]


@pytest.mark.parametrize("shape", [(11, 19, 3), (7, 13), (9, 5, 4), (1, 1, 3), (2, 1)])
def test_cut_outs_match_the_reference(every_isa, shape):
    rng, image = np.random.default_rng(shape), noise(*shape)
    corners = (SQUARE + rng.uniform(-0.2, 0.2, (4, 4, 2))) * shape[1::-1]
    corners[1], corners[2] = np.roll(corners[1], 1, 0), corners[2, ::-1]  # Turned, and mirrored.
    corners = corners.astype(np.float32).astype(float)
    inputs = {"Image": guarded(image), "Corners": corners}
    for height, width in [(1, 3), (9, 4), (17, 21)]:
        ragged = run("crop_corners", inputs, STYLE | {"height": height})["Out"].sequences()
        fixed = STYLE | {"size": [height, width], "pad_value": 51.0}
        stretched = run("crop_corners", inputs, fixed)["Out"].data
        padded = run("crop_corners", inputs, fixed | {"fit": "center_crop"})["Out"].data
        for at, each in enumerate(corners):
            own = own_width(each, height)
            canvas = np.full((height, width, 3), 51.0)
            canvas[:, :own] = warped(image, each, height, own)[:, max(own - width, 0) // 2 :][
                :, :width
            ]
            for got, pixels in [
                (ragged[at].transpose(2, 0, 1), warped(image, each, height, own)),
                (stretched[at].transpose(1, 2, 0), warped(image, each, height, width)),
                (padded[at].transpose(1, 2, 0), canvas),
            ]:
                np.testing.assert_allclose(got, styled(pixels), atol=1e-4)


def test_corners_without_an_area_give_nothing_and_the_rest_keep_their_images(every_isa):
    images = [np.full((2, 4, 4, 3), 10, np.uint8), np.full((3, 5), 30, np.uint8)]
    corners = [SQUARE * [4, 2], SQUARE * 0, SQUARE + np.nan, SQUARE * 3e38, SQUARE[[0, 2, 1, 3]]]
    inputs = {"Image": images, "Corners": Tensor(np.float32(corners), [[0, 2, 2, 5]])}
    out = run("crop_corners", inputs, {"height": 2, "scale": 1.0})["Out"]
    assert [level.tolist() for level in out.lod] == [[0, 2, 2, 5], [0, 4, 4, 4, 6, 9]]
    assert out.data[:, 0, 0].tolist() == [10] * 4 + [30] * 5
    out = run("crop_corners", inputs, {"size": [2, 2], "scale": 1.0})["Out"]
    assert out.data.mean(axis=(1, 2, 3)).tolist() == [10, 114, 114, 30, 30]


@pytest.mark.parametrize(
    ("shape", "attrs", "problem"),
    [
        ((1, 3, 2), {}, r"must be \[K, 4, 2\]"),
        ((1, 4, 2), {"size": [3]}, "size has 1 entries"),
        ((1, 4, 2), {"fit": "center_crop"}, "needs a size"),
    ],
)
def test_bad_requests_are_refused(shape, attrs, problem):
    with pytest.raises(InvalidArgumentError, match=problem):
        run("crop_corners", {"Image": noise(4, 4), "Corners": np.ones(shape)}, attrs)
