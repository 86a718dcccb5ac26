"""A runtime from another package, which pip installs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lodserve import Client, InvalidArgumentError
from support.pipelines import scaling_model, write_pipeline
from support.server import LODSERVE, Server, wait_until

SOURCE = Path(__file__).with_name("plug_in")
WEIGHTS = np.float32([[1, 2, 3], [4, 5, 1 / 3]])
STEP = """
    inputs.X = {{ type = "float32", shape = [-1, 2] }}
    steps.model = {{ input = "X", {} }}
    outputs.Out = "model"
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It sees the plug-in, and two more that are broken."""
    root = tmp_path_factory.mktemp("plug_in")
    source, site = shutil.copytree(SOURCE, root / "source"), root / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", site, source], check=True)
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    entries = "[lodserve.runtimes]\nabsent = no_such_module:Model\nwrong = json:loads\n"
    (broken / "entry_points.txt").write_text(entries)
    return {"PYTHONPATH": str(site)}


def lodserve(environment, *words):
    command = [*LODSERVE, *map(str, words)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def dense(folder, keys=""):
    write_pipeline(folder, STEP.format('model = "model.npy"' + keys))
    np.save(folder / "model.npy", WEIGHTS)
    return folder


def test_it_is_served_and_reloaded_like_any_model(environment, tmp_path):
    dense(tmp_path / "by_suffix")
    dense(tmp_path / "half", ', runtime = "dense", precision = "float16"')
    flags = "--pipelines", tmp_path, "--reload-interval", 0.05
    with Server(*flags, env=environment) as server, Client(server.address) as client:

        def answer(name):
            return client.run(name, {"X": np.eye(2, dtype=np.float32)})["Out"].data

        np.testing.assert_array_equal(answer("by_suffix"), WEIGHTS)
        np.testing.assert_array_equal(answer("half"), WEIGHTS.astype(np.float16))
        with pytest.raises(InvalidArgumentError, match="step model: x must be finite"):
            client.run("half", {"X": [[np.nan, 1]]})
        np.save(tmp_path / "by_suffix/model.npy", -WEIGHTS)
        wait_until(lambda: np.array_equal(answer("by_suffix"), -WEIGHTS))


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        (', runtime = "dens"', "dense"),
        (', runtime = "absent"', "the runtime absent cannot be imported: ModuleNotFoundError"),
        (', runtime = "wrong"', "the runtime wrong is not a subclass of lodserve_server.Model"),
        (', runtime = "onnxruntime"', "reads .onnx, .ort files, not model.npy, which is for dense"),
        (', precision = "bfloat16"', "dense computes in float32 or float16"),
        (', providers = ["CPUExecutionProvider"]', "dense does not take the key providers"),
    ],
)
def test_a_wrong_key_is_named(keys, problem, environment, tmp_path):
    result = lodserve(environment, "check", dense(tmp_path / "p", keys))
    assert result.returncode == 1
    assert problem in result.stderr


def test_its_own_exception_at_load_names_the_file(environment, tmp_path):
    (dense(tmp_path / "p") / "model.npy").write_bytes(b"no array")
    assert (
        "model.npy is not a usable model: dense says"
        in lodserve(environment, "check", tmp_path).stderr
    )


def test_a_broken_plug_in_leaves_other_models_alone(environment, tmp_path):
    write_pipeline(tmp_path / "p", STEP.format('model = "model.old"'), model_old=scaling_model(2))
    assert lodserve(environment, "check", tmp_path).returncode == 0


def test_init_and_doctor_know_it(environment, tmp_path):
    np.save(tmp_path / "layer.npy", WEIGHTS)
    result = lodserve(environment, "init", tmp_path / "layer.npy", tmp_path / "p")
    assert result.returncode == 0, result.stderr
    report = json.loads(lodserve(environment, "doctor", "--json").stdout)
    runtimes = {runtime["name"]: runtime for runtime in report["runtimes"]}
    assert (runtimes["dense"]["version"], runtimes["dense"]["suffixes"]) == ("1.0", [".npy"])
    assert "cannot be imported" in runtimes["absent"]["problem"]
    assert all(runtimes[name]["version"] for name in ("onnxruntime", "openvino", "ncnn", "litert"))


def test_the_manual_shows_this_plug_in():
    page = (Path(__file__).parents[2] / "docs/adding-a-runtime.md").read_text()
    assert (SOURCE / "lodserve_dense.py").read_text() in page
