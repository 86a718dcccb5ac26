"""The manual's pipeline for a DETR, on a small model with the same ports."""

import json
import re
from pathlib import Path

import numpy as np

from lodserve_server import load_pipeline
from support.pipelines import onnx_model

MANUAL = Path(__file__).parents[2] / "docs/models.md"


def test_the_pipeline_of_the_manual(tmp_path):
    text = re.search(r"### DETR.*?```toml\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
    (tmp_path / "pipeline.toml").write_text(text, "utf-8")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "dog", "1": "cat"}}))
    chances = np.float32([[[0.6, 0.1, 0.3], [0.01, 0.01, 0.98], [0.02, 0.95, 0.03]]])
    boxes = np.float32([[[0.9, 0.5, 0.4, 0.2], [0.5, 0.5, 1, 1], [0.25, 0.5, 0.1, 0.5]]])
    nodes = [("ReduceMean", ["pixel_values"], "mean", {"keepdims": 0})]
    nodes += [("Add", ["mean", "l"], "logits", {}), ("Identity", ["b"], "pred_boxes", {})]
    outputs = {"logits": ("float32", [1, 3, 3]), "pred_boxes": ("float32", [1, 3, 4])}
    inputs = {"pixel_values": ("float32", [1, 3, "height", "width"])}
    model = onnx_model(nodes, inputs, outputs, l=np.log(chances), b=boxes)
    (tmp_path / "model.onnx").write_bytes(model)
    pipeline = load_pipeline(tmp_path)

    wide, tall = np.zeros((100, 200, 3), np.uint8), np.zeros((80, 40, 3), np.uint8)
    out = pipeline.run({"Image": [wide, tall]})
    assert [names.tolist() for names in out["Labels"].sequences()] == [["cat"], ["cat"]]
    wanted = [[1, 0.95, 40, 25, 60, 75], [1, 0.95, 8, 20, 12, 60]]
    np.testing.assert_allclose(out["Out"].data, wanted, atol=1e-4)
    out = pipeline.run({"Image": wide}, {"score_threshold": 0.5})
    np.testing.assert_allclose(out["Out"].data[1:], [[0, 0.6, 140, 40, 200, 60]], atol=1e-4)
