"""The command itself, against a hub that is a local folder."""

import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

FETCH = Path(__file__).parents[2] / "deploy/pipelines/fetch.py"
WEIGHTS = "timm/resnet18.a1_in1k/resolve/491b427b45c94c7fb0e78b5474cc919aff584bbf/model.safetensors"


@pytest.fixture
def fetch(tmp_path):
    def run(name, *python_flags):
        command = [sys.executable, *python_flags, FETCH, name, "--into", tmp_path / "my pipelines"]
        env = os.environ | {"HF_ENDPOINT": (tmp_path / "hub").as_uri()}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode != 0
        assert "Traceback" not in done.stderr
        return done.stderr

    return run


def test_an_unknown_name_lists_the_known(fetch):
    assert "classify" in fetch("clasify")


def test_a_conversion_says_what_it_needs(fetch):
    assert "pip install onnx safetensors" in fetch("classify", "-S")


def test_a_failed_download_leaves_nothing(fetch, tmp_path):
    assert "cannot download" in fetch("classify")
    assert not list((tmp_path / "my pipelines").iterdir())


def test_a_changed_source_is_refused_and_the_old_model_kept(fetch, tmp_path):
    old = tmp_path / "my pipelines/classify/model.onnx"
    for file in (tmp_path / "hub" / WEIGHTS, old):
        file.parent.mkdir(parents=True)
        file.write_text("other")
    assert "SHA-256" in fetch("classify")
    assert list(old.parent.iterdir()) == [old]
    assert old.read_text() == "other"


def test_fetching_again_replaces_the_model_and_keeps_edits(tmp_path):
    script = runpy.run_path(str(FETCH))
    script["RECIPES"]["layout"] = lambda folder: (folder / "model.onnx").write_text("fetched")
    folder = script["fetch"]("layout", tmp_path)
    for name in ("model.onnx", "pipeline.toml"):
        (folder / name).write_text("edited")
    script["fetch"]("layout", tmp_path)
    assert (folder / "model.onnx").read_text() == "fetched"
    assert (folder / "pipeline.toml").read_text() == "edited"
    assert (folder / "labels.txt").exists()
    assert list(tmp_path.iterdir()) == [folder]


def test_a_model_that_its_makers_have_not_converted_says_how_to(fetch):
    assert "_infer/model.pdmodel" in fetch("layout")


def test_a_paddle_model_comes_with_its_weights_and_is_named_in_the_pipeline(tmp_path, capsys):
    script = runpy.run_path(str(FETCH))
    for suffix in ("pdmodel", "pdiparams", "onnx"):
        (tmp_path / f"own.{suffix}").write_text(suffix)
    folder = script["fetch"]("layout", tmp_path, tmp_path / "own.pdmodel")
    assert (folder / "model.pdiparams").read_text() == "pdiparams"
    assert 'model = "model.pdmodel"' in (folder / "pipeline.toml").read_text()
    assert not capsys.readouterr().err
    script["fetch"]("layout", tmp_path, tmp_path / "own.onnx")
    assert 'set model = "model.onnx"' in capsys.readouterr().err


def test_read_is_set_up_for_its_makers_direction_classifier(tmp_path, capsys):
    script = runpy.run_path(str(FETCH))
    script["RECIPES"]["read"] = lambda folder: (folder / "textline_ori.onnx").write_text("fetched")
    for _ in range(2):
        steps = tomllib.loads((script["fetch"]("read", tmp_path) / "pipeline.toml").read_text())[
            "steps"
        ]
        assert steps["direction"]["model"] == "textline_ori.onnx"
        assert steps["samples"]["size"] == [80, 160]
    assert not capsys.readouterr().err


def test_read_says_which_model_a_folder_lacks(tmp_path):
    script = runpy.run_path(str(FETCH))
    with pytest.raises(script["FetchError"], match=r"one \*rec\*.onnx, not 0"):
        script["fetch"]("read", tmp_path / "into", tmp_path)
