"""What a user without a runtime's extra is told, and that a server imports none unasked."""

import json
import subprocess
import sys

import pytest

from support.pipelines import scaling_model, write_pipeline

LIBRARIES = ["openvino", "ncnn", "ai_edge_litert"]
WITHOUT = f"import sys; sys.modules.update(dict.fromkeys({LIBRARIES}))\n"
MAIN = "from lodserve_server.cli import main; main()"
STEP = """
    inputs.X = {{ type = "float32", shape = [-1, 2] }}
    steps.m = {{ input = "X", model = "{}" }}
    outputs.Out = "m"
"""


def lodserve(*words):
    command = [sys.executable, "-c", WITHOUT + MAIN, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("suffix", "extra"),
    [("xml", "openvino"), ("pdmodel", "openvino"), ("param", "ncnn"), ("tflite", "litert")],
)
def test_init_and_check_name_the_extra(suffix, extra, tmp_path):
    files = {f"model_{each}": b"" for each in (suffix, "bin", "pdiparams")}
    folder = write_pipeline(tmp_path / "p", STEP.format(f"model.{suffix}"), **files)
    advice = f"install lodserve with its extra [{extra}]"
    assert advice in lodserve("check", folder).stderr
    assert advice in lodserve("init", folder / f"model.{suffix}", tmp_path / "new").stderr
    assert not (tmp_path / "new").exists()


def test_doctor_names_every_missing_extra():
    runtimes = json.loads(lodserve("doctor", "--json").stdout)["runtimes"]
    assert "CPUExecutionProvider" in runtimes[0]["providers"]
    assert [each["problem"].rpartition(" ")[2] for each in runtimes[1:]] == [
        "[openvino]",
        "[ncnn]",
        "[litert]",
    ]


def test_an_onnx_pipeline_imports_no_other_runtime(tmp_path):
    write_pipeline(tmp_path, STEP.format("model.onnx"), model_onnx=scaling_model(2))
    code = "import sys, lodserve_server as s; s.load_pipeline(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert "onnxruntime" in modules
    assert not {name.rpartition(".")[2] for name in modules} & {*LIBRARIES, "litert", "tomlkit"}
