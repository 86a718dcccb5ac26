import subprocess
import sys

import numpy as np
import pytest

import lodserve
from lodserve_server import load_pipeline
from support.pipelines import scaling_model, write_pipeline

SCALE = """
inputs.X = { type = "float32", shape = [-1, 2] }
attrs.axis = -1
steps.model = { model = "model.onnx", input = "X" }
steps.soft = { op = "softmax", X = "model", axis = "$axis" }
outputs = { Scaled = "model", Soft = "soft" }
"""


@pytest.fixture
def folder(tmp_path):
    return write_pipeline(tmp_path / "scale", SCALE, model_onnx=scaling_model(2))


def test_a_pipeline_runs_and_refuses_as_it_would_on_a_server(folder, monkeypatch):
    monkeypatch.chdir(folder)
    scale = load_pipeline(".")
    out = scale.run({"X": lodserve.Tensor([[1, 2]], [[0, 1]])}, {"axis": 0})
    np.testing.assert_array_equal(out["Scaled"].sequences(), [[[2, 4]]])
    np.testing.assert_array_equal(out["Soft"].data, [[1, 1]])
    with pytest.raises(lodserve.InvalidArgumentError, match=r"^scale: step soft: axis"):
        scale.run({"X": [[1, 2]]}, {"axis": 5})


def test_a_failing_step_names_its_cause(tmp_path):
    text = 'inputs.X = "int64"\nsteps.s = { python = "s.py:f", inputs.x = "X" }\noutputs.Out = "s"'
    write_pipeline(tmp_path / "p", text, s_py="def f(x): return [[7][x.data[0]]]")
    with pytest.raises(lodserve.InternalError, match=r"^p: step s failed: IndexError"):
        load_pipeline(tmp_path / "p").run({"X": [1]})


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(lodserve.InvalidArgumentError, match=r"^nothing/pipeline.toml: cannot read"):
        load_pipeline(tmp_path / "nothing")


def test_it_imports_neither_grpc_nor_click(folder):
    script = f"""
import sys, lodserve_server
lodserve_server.load_pipeline({str(folder)!r}).run({{"X": [[1, 2]]}})
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "onnxruntime" in modules
    assert not {"grpc", "click"} & set(modules)
