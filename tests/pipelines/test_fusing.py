import dataclasses

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_kernels.limits import Limits
from lodserve_proto.errors import TooLargeError
from support.pipelines import RESOURCES, load, onnx_model, write_pipeline

WEIGHTS = np.random.default_rng(0).normal(size=(2, 500)).astype(np.float32)
TEXT = """
    inputs.X = { type = "float32", shape = [-1, 2], lod_levels = 2 }
    steps.model = { model = "model.onnx", input = "X", sequence_axis = 1, max_batch = 1 }
    steps.decode = { op = "ctc_greedy_decode", X = "model" }
    outputs.Out = "decode"
    outputs.Scores = "decode.Scores"
    outputs.Confidence = "decode.Confidence"
"""
X = Tensor(
    np.random.default_rng(1).normal(size=(70, 2)).astype(np.float32),
    [[0, 2, 2, 5], [0, 20, 20, 35, 50, 70]],
)


def pipeline(folder, text):
    ports = {"x": ("float32", ["N", "T", 2])}, {"y": ("float32", ["N", "T", 500])}
    model = onnx_model([("MatMul", ["x", "w"], "y", {})], *ports, w=WEIGHTS)
    resources = dataclasses.replace(RESOURCES, limits=Limits(max_output_size=100_000))
    return load(write_pipeline(folder, text, model_onnx=model), resources)


def test_scores_that_are_only_decoded_need_room_for_one_sequence(tmp_path):
    out = pipeline(tmp_path, TEXT)({"X": X})
    for name, expected in run("ctc_greedy_decode", {"X": Tensor(X.data @ WEIGHTS, X.lod)}).items():
        np.testing.assert_allclose(out[name].data, expected.data, rtol=1e-4)
        assert list(map(list, out[name].lod)) == list(map(list, expected.lod))


def test_scores_that_are_an_output_are_kept(tmp_path):
    call = pipeline(tmp_path, f'{TEXT}    outputs.Logits = "model"')
    assert call({"X": Tensor(X.data[:5], [[0, 2], [0, 2, 5]])})["Logits"].data.shape == (5, 500)
    with pytest.raises(TooLargeError):
        call({"X": X})
