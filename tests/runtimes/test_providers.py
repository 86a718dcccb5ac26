"""ONNX Runtime's providers. `make check-runtimes` also runs this on a build with a second one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lodserve import Client, InvalidArgumentError
from lodserve_server.pipelines.loading import load_pipeline
from lodserve_server.runtimes.onnx_session import import_runtime
from support.pipelines import RESOURCES, load, scaling_model, write_pipeline
from support.server import Server

OPENVINO = "OpenVINOExecutionProvider"
AVAILABLE = import_runtime().get_available_providers()
second = pytest.mark.skipif(OPENVINO not in AVAILABLE, reason="needs onnxruntime-openvino")


def doubling(folder, providers):
    text = f"""
        inputs.X = {{ type = "float32", shape = [-1, 2] }}
        steps.model = {{ model = "model.onnx", input = "X", providers = {providers} }}
        outputs.Out = "model"
    """
    return write_pipeline(folder, text, model_onnx=scaling_model(2))


def test_the_cpu_may_be_named(tmp_path):
    run = load(doubling(tmp_path, '["CPUExecutionProvider"]'))
    assert run({"X": [[1, 2]]})["Out"].data.tolist() == [[2, 4]]


@pytest.mark.parametrize(
    ("providers", "problem"),
    [
        ('["CUDAExecutionProvider"]', "has no CUDAExecutionProvider, only .*install a build"),
        ('["TensorrtExecutionProvider", "CPUExecutionProvider"]', "has no Tensorrt"),
        ('[{ name = "CUDAExecutionProvider", device_id = 0 }]', "has no CUDAExecutionProvider"),
        ('["cuda"]', "has no cuda, only .*CPUExecutionProvider$"),
        ('"CPUExecutionProvider"', "must be a list"),
        ("[{ device_id = 0 }]", "a table with its options"),
        ('["CPUExecutionProvider", "CPUExecutionProvider"]', "twice"),
    ],
)
def test_a_missing_or_misspelt_provider_is_a_load_error(providers, problem, tmp_path):
    with pytest.raises(InvalidArgumentError, match=problem):
        load(doubling(tmp_path, providers))


@pytest.mark.skipif("AzureExecutionProvider" not in AVAILABLE, reason="needs the stock build")
def test_a_provider_that_takes_no_node_is_reported(tmp_path):
    pipeline = load_pipeline(doubling(tmp_path, '["AzureExecutionProvider"]'), RESOURCES)
    pipeline.steps["model"].examine("model", None)
    assert "the CPU runs it all" in pipeline.findings.warnings[0]


@second
@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ('device_type = "NPU"', "did not start"),
        ("no_such = 1", "Invalid.*no_such"),
    ],
)
def test_a_second_provider_that_fails_to_start_is_a_load_error(options, problem, tmp_path):
    with pytest.raises(InvalidArgumentError, match=problem):
        load(doubling(tmp_path, f'[{{ name = "{OPENVINO}", {options} }}]'))


@second
def test_a_second_provider_finds_the_same_objects(workloads, tmp_path):
    ready = Path(__file__).parents[2] / "deploy/pipelines/detect"
    for name in ("cpu", "second"):
        shutil.copytree(ready, tmp_path / name)
        shutil.copy(workloads / "FastestDet.onnx", tmp_path / name / "model.onnx")
    file = tmp_path / "second/pipeline.toml"
    key = f'providers = [{{ name = "{OPENVINO}", device_type = "CPU" }}]'
    file.write_text(file.read_text().replace("[steps.model]", f"[steps.model]\n{key}"))
    pipeline = load_pipeline(file.parent, RESOURCES)
    pipeline.steps["model"].examine("model", None)
    assert f"on {OPENVINO}" in pipeline.findings.notes[0]
    assert "CPUExecutionProvider" not in pipeline.findings.notes[0]
    with Server("--pipelines", tmp_path) as server, Client(server.address) as client:
        photo = {"Image": (workloads / "coffee.jpg").read_bytes()}
        expected, found = (client.run(name, photo)["Out"].data for name in ("cpu", "second"))
    assert len(found) == 4
    np.testing.assert_allclose(found, expected, atol=1e-2)
