"""`prepare_image` at a size that follows its images."""

import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError
from support.pixels import noise


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(50, 75)], [48, 72]),
        ([(10, 15)], [40, 64]),
        ([(1, 1)], [40, 40]),
        ([(300, 200)], [96, 64]),
        ([(1, 900)], [8, 120]),
        ([(48, 80), (64, 40)], [64, 80]),
    ],
)
def test_the_size_follows_the_images(shapes, size):
    inputs = {"Image": [noise(*shape) for shape in shapes]}
    out = run("prepare_image", inputs, {"size": [100, 120], "short_side": 40, "multiple_of": 8})
    for name, expected in run("prepare_image", inputs, {"size": size}).items():
        np.testing.assert_array_equal(out[name].data, expected.data)


def test_a_size_below_the_multiple_is_refused():
    with pytest.raises(InvalidArgumentError, match="at least multiple_of"):
        run("prepare_image", {"Image": noise(4, 4)}, {"size": [16, 64], "multiple_of": 32})
