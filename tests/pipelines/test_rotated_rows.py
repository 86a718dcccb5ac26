"""`init` on exports for rotated boxes that are end-to-end, or have their NMS inside."""

import numpy as np
import onnx
import pytest

from lodserve_server import load_pipeline
from support import rotated
from support.pipelines import onnx_model
from support.ultralytics import init

# The second row overlaps the first, the third runs past the image, and the last is padding.
ROWS = np.float32(
    [
        [30, 32, 20, 8, 0.9, 1, 0.5],
        [30, 32, 20, 8, 0.8, 1, 0.55],
        [2, 20, 12, 30, 0.6, 0, 2.0],
        [40, 40, 5, 5, 0.2, 2, 0.0],
        [0, 0, 0, 0, 0, 0, 0],
    ]
)


@pytest.mark.parametrize("kind", [{"end2end": "True"}, {"args": "{'nms': True}"}], ids=str)
def test_rows_become_corners_with_no_further_nms(tmp_path, kind):
    nodes = [
        ("ReduceMean", ["images"], "mean", {"keepdims": 0}),
        ("Mul", ["mean", "zero"], "z", {}),
    ]
    nodes += [("Add", ["z", "rows"], "output0", {})]
    ports = {"images": ("float32", [1, 3, 64, 64])}, {"output0": ("float32", [1, 5, 7])}
    model = onnx.load_from_string(onnx_model(nodes, *ports, rows=ROWS[None], zero=np.float32(0)))
    names = "{0: 'plane', 1: 'ship', 2: 'bridge'}"
    onnx.helper.set_model_props(model, {"task": "obb", "names": names, **kind})
    onnx.save(model, tmp_path / "obb.onnx")
    init(tmp_path / "obb.onnx", tmp_path / "obb")
    pipeline = load_pipeline(tmp_path / "obb")

    images = [np.zeros((64, 128, 3), np.uint8), np.zeros((64, 64, 3), np.uint8)]
    out = pipeline.run({"Image": images})
    corners = rotated.corners(ROWS[:3, [0, 1, 2, 3, 6]])
    wanted = np.concatenate([(corners - [0, 16]) * 2, corners])
    assert out["Labels"].data.tolist() == ["ship", "ship", "plane"] * 2
    np.testing.assert_allclose(out["Corners"].data, wanted, atol=1e-4)
    np.testing.assert_allclose(out["Out"].data[:, 2:], rotated.hulls(wanted), atol=1e-4)
    planes = pipeline.run({"Image": images}, {"classes": ["plane"]})["Corners"]
    np.testing.assert_allclose(planes.data, wanted[[2, 5]], atol=1e-4)
