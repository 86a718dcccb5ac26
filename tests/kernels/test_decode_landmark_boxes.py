import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError
from support import heads
from support.memory import guarded

STRIDES = [8, 16, 32]


def head(images, size, classes, points):
    rng = np.random.default_rng(0)
    cells = [len(heads.grids(size, [stride])[0]) for stride in STRIDES]
    return {
        slot: [guarded(np.float32(rng.uniform(-0.5, 1.5, (images, m, width)))) for m in cells]
        for slot, width in {
            "Scores": classes,
            "Objectness": 1,
            "Boxes": 4,
            "Points": points,
        }.items()
    }


@pytest.mark.parametrize(
    ("images", "size", "classes", "points"),
    [(1, [1, 1], 1, 5), (2, [100, 90], 1, 5), (3, [33, 70], 18, 1), (1, [64, 64], 2, 0)],
)
def test_it_matches_the_reference(every_isa, images, size, classes, points):
    inputs = head(images, size, classes, 2 * points)
    inputs["Scores"][0][0, 0, 0] = np.nan
    out = run("decode_landmark_boxes", inputs, {"input_size": size})
    exact = ([level.astype(np.float64) for level in levels] for levels in inputs.values())
    wanted = heads.landmarks(*exact, *heads.grids(size, STRIDES))
    for got, want, atol in zip(out.values(), wanted, (1e-4, 1e-6, 1e-4), strict=True):
        np.testing.assert_allclose(got.data, want, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("points", "attrs", "message"),
    [
        (10, {"strides": [8, 16]}, "Scores has 3 tensors"),
        (
            10,
            {"input_size": [64, 32]},
            r"Scores\[0\] has shape \[1, 16, 1\], but must be \[1, 32, 1\]",
        ),
        (9, {}, "must be even"),
    ],
)
def test_errors(points, attrs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        run(
            "decode_landmark_boxes", head(1, [32, 32], 1, points), {"input_size": [32, 32], **attrs}
        )
