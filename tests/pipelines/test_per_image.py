import dataclasses

import numpy as np
import pytest

from lodserve_kernels.limits import Limits
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support.pipelines import RESOURCES, load, write_pipeline

TEXT = """
    per_image.max_images = 9
    inputs.Image = "image"
    outputs = { Corners = "boxes", Transform = "map.Transform" }
    [steps.map]
    op = "prepare_image"
    Image = "Image"
    size = [64, 64]
    multiple_of = 4
    channels = 1
    [steps.boxes]
    op = "text_boxes"
    X = "map"
    Transform = "map.Transform"
    expansion = 0
    keep_top_k = 4
"""


def white(*shape):
    return np.full(shape, 255, np.uint8)


def test_each_image_runs_at_its_own_size(tmp_path):
    call = load(write_pipeline(tmp_path, TEXT))
    out = call({"Image": [white(8, 40), 0 * white(4, 4), white(2, 24, 20, 3)]})
    assert out["Corners"].lod[0].tolist() == [0, 1, 1, 2, 3]
    assert out["Corners"].data[:, 2].tolist() == [[39, 7], [19, 23], [19, 23]]
    assert out["Transform"].data[:, :2].tolist() == [[1, 1]] * 4
    empty = call({"Image": white(0, 8, 8, 3)})["Corners"]
    assert (empty.data.shape, empty.lod[0].tolist()) == ((0, 4, 2), [0])


def test_the_call_as_a_whole_is_limited(tmp_path):
    resources = dataclasses.replace(RESOURCES, limits=Limits(max_output_size=100_000))
    call = load(write_pipeline(tmp_path, TEXT.replace('s = "boxes"', 's = "map"')), resources)
    with pytest.raises(TooLargeError, match="limit of 9 images"):
        call({"Image": white(10, 4, 4, 3)})
    with pytest.raises(TooLargeError, match="results are past the output limit"):
        call({"Image": white(9, 64, 64, 3)})
    with pytest.raises(InvalidArgumentError, match=r"\[1, 4, 4\] for one image and \[1, 8, 8\]"):
        call({"Image": [white(4, 4), white(8, 8)]})


@pytest.mark.parametrize(
    ("line", "problem"),
    [('inputs.X = "float32"', "one input"), ("batching = {}", "cannot go with")],
)
def test_what_cannot_be_split_is_refused(tmp_path, line, problem):
    with pytest.raises(InvalidArgumentError, match=problem):
        load(write_pipeline(tmp_path, f"    {line}{TEXT}"))
