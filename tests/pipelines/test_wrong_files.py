"""A file that cannot run gets advice, and an ONNX file runs under any name."""

import pytest
from click.testing import CliRunner

from lodserve import InvalidArgumentError
from lodserve_server.cli import main
from lodserve_server.pipelines.folder import PipelineFolder
from support.pipelines import load, scaling_model, write_pipeline

JUNK = b"\xff" * 64
TFLITE = b"\x1c\0\0\0TFL3" + JUNK
PDMODEL = b"\x0a\xaf\x42\x08\x00\x10" + b"\xff" * 9 + b"\x01" + JUNK


def pipeline(folder, name, content):
    text = f"""
        inputs.X = {{ type = "float32", shape = [-1, 2] }}
        steps.model = {{ model = "{name}", input = "X" }}
        outputs.Out = "model"
    """
    (write_pipeline(folder, text) / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("best.pt", JUNK, "yolo export model=best.pt"),
        ("m.onnx", b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "torch.onnx.export"),
        ("m.safetensors", JUNK, "weights without a graph"),
        ("m.keras", JUNK, "TFLiteConverter"),
        ("m.pb", JUNK, "tf2onnx"),
        ("m.engine", JUNK, "TensorrtExecutionProvider"),
        ("m.rknn", JUNK, "Rockchip"),
        ("m.nb", JUNK, "Use the .pdmodel"),
        ("m.json", b'{"base_code":{"magic":"pir"}}', "--params_filename m.pdiparams"),
        ("m.pdiparams", JUNK, "Put its .pdmodel"),
        ("m.onnx", TFLITE, "must end in .tflite"),
        ("m.onnx", PDMODEL, "must end in .pdmodel"),
        ("m.tflite", b"7767517\n1 1\n", "must end in .param"),
        ("m.param", b'<?xml version="1.0"?>\n<net name="m">', "must end in .xml"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.tflite", b"\n<!DOCTYPE html>", "a web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_check_and_init_give_the_same_advice(tmp_path, name, content, advice):
    folder = pipeline(tmp_path / "p", name, content)
    for words in (["check", folder], ["init", folder / name, tmp_path / "new"]):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 1
        assert advice in " ".join(result.output.split())
    assert not (tmp_path / "new").exists()


def test_weights_given_as_the_model_name_it(tmp_path):
    (pipeline(tmp_path, "m.ncnn.bin", JUNK) / "m.ncnn.param").write_text("7767517\n")
    with pytest.raises(InvalidArgumentError, match=r"Give m\.ncnn\.param as the model"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["m", "m.pb", "m.bin", "m.pt", "m.xml", "m.tflite"])
def test_onnx_runs_under_any_name(tmp_path, name):
    run = load(pipeline(tmp_path, name, scaling_model(2)))
    assert run({"X": [[1.0, 2.0]]})["Out"].data.tolist() == [[2, 4]]


@pytest.mark.parametrize(
    ("model", "weights"),
    [(".m.xml", ".m.bin"), ("../m.ncnn.param", "../m.ncnn.bin"), ("m.pdmodel", "m.pdiparams")],
)
def test_a_models_weights_count_as_named_even_if_they_come_later(tmp_path, model, weights):
    folder = PipelineFolder(pipeline(tmp_path / "p", model, JUNK))
    before = folder.scan()
    (folder.path / weights).write_bytes(JUNK)
    assert folder.changes(before, folder.scan()) == {weights}
    assert folder.is_named(weights)
