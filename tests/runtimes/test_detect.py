"""FastestDet finds the same objects on each runtime, and in each format."""

import numpy as np
import pytest

from lodserve import Client
from support.detect import PHOTOS
from support.runtimes import FASTESTDET, install_detect_as
from support.server import Server


@pytest.fixture(scope="module")
def detect(workloads, tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    for name, sample in FASTESTDET.items():
        install_detect_as(root / name, workloads, sample)
    photos = [(workloads / name).read_bytes() for name in PHOTOS]
    with Server("--pipelines", root) as server, Client(server.address) as client:
        yield lambda name: client.run(name, {"Image": photos})


@pytest.mark.parametrize("name", FASTESTDET)
def test_it_finds_the_objects_that_onnx_runtime_finds(detect, name):
    found, wanted = detect(name), detect("onnxruntime")["Out"].data
    assert [names.tolist() for names in found["Labels"].sequences()] == [
        ["person"],
        ["cat"],
        ["cup", "diningtable", "bowl", "bowl"],
    ]
    # The ncnn file stores its weights as float16.
    scores, pixels = (5e-3, 1) if name == "ncnn" else (1e-4, 0.01)
    np.testing.assert_allclose(found["Out"].data[:, :2], wanted[:, :2], rtol=0, atol=scores)
    np.testing.assert_allclose(found["Out"].data[:, 2:], wanted[:, 2:], rtol=0, atol=pixels)
