import codecs
import tomllib

import pytest

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.tuning.tuned_folder import TunedFolder
from lodserve_server.pipelines.text_files import read_text

TABLE = """format = 2

[steps.m]
  model = 'model.onnx'  # Ours, modèle.
  input = "X"

# This comment belongs to the outputs.
[outputs]
Out = "m"
"""
LAYOUTS = {
    "table": TABLE,
    "inline": '[steps]\nm = { input = "X", model = "model.onnx" } # Ours.\n',
    "dotted": '[steps]\nm.model = "model.onnx"\n"n".op = "softmax"\nm.input = "X"\n',
    "dotted at the top": 'steps.m.input = "X"\nsteps . "m".model = "model.onnx"',
    "dotted inline": 'steps = {m.model="model.onnx",m.input="X"}\n',
    "subtable": '[steps.m]\nmodel = "model.onnx"\n[outputs]\n[steps.m.inputs]\nx = "X"\n',
    "own keys": '[steps.m]\nprecision = "half" # Why.\nmodel = "model.onnx"\nproviders = ["A"]\n',
}
KEYS = {"model": "model.onnx", "runtime": "openvino", "shapes": {"in.1": [1, 3]}}


def make(folder, raw):
    (folder / "model.onnx").write_bytes(b"original")
    (folder / "pipeline.toml").write_bytes(raw)
    return folder / "pipeline.toml"


def write(folder, content=b"int8", keys=KEYS):
    made = folder.parent / "int8.onnx"
    made.write_bytes(content)
    TunedFolder(folder).write({"m": keys}, {"m": [made]})
    return tomllib.loads(read_text(folder / "pipeline.toml"))["steps"]["m"]


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "p").mkdir()
    return tmp_path / "p"


def test_new_keys_follow_the_model_and_the_rest_stays(folder):
    toml = make(folder, TABLE.encode())
    toml.chmod(0o640)
    model = write(folder)["model"]
    added = '  runtime = "openvino"\n  shapes = { "in.1" = [1, 3] }\n  input'
    assert toml.read_text() == TABLE.replace("'model.onnx'", f'"{model}"').replace("  input", added)
    assert (folder / model).read_bytes() == b"int8"
    assert (folder / "model.onnx").read_bytes() == b"original"
    assert {path.stat().st_mode & 0o777 for path in (toml, folder / model)} == {0o640}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("edit", ["", "# Mine.\n"])
def test_undo_restores_every_layout_and_keeps_later_edits(folder, layout, newline, edit):
    text, edit = (each.replace("\n", newline).encode() for each in (LAYOUTS[layout], edit))
    toml = make(folder, text)
    first, second = write(folder), write(folder, b"another")
    assert (second["runtime"], second["shapes"]) == (KEYS["runtime"], KEYS["shapes"])
    assert names(folder) == {"model.onnx", "pipeline.toml", ".tune.json", second["model"]}
    assert first["model"] != second["model"]
    assert TunedFolder(folder).original_model(second["model"]) == "model.onnx"
    if newline.encode() in text:
        assert not {10, 13} & set(toml.read_bytes().replace(newline.encode(), b""))
        toml.write_bytes(edit + toml.read_bytes())
        text = edit + text
    assert TunedFolder(folder).undo() == []
    assert toml.read_bytes() == text
    assert names(folder) == {"model.onnx", "pipeline.toml"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_encoding_stays(folder, encoding):
    toml = make(folder, raw := f"\ufeff{TABLE}".encode(encoding))
    assert write(folder)["runtime"] == "openvino"
    assert toml.read_bytes().startswith("\ufeffformat".encode(encoding))
    TunedFolder(folder).undo()
    assert toml.read_bytes() == raw


def test_an_edit_between_two_writes_survives_the_undo(folder):
    toml = make(folder, codecs.BOM_UTF8 + TABLE.encode())
    write(folder)
    toml.write_bytes(toml.read_bytes().replace(b'"X"', b'"Y"'))
    write(folder, b"another", {"model": "model.onnx"})
    assert "openvino" not in read_text(toml)
    TunedFolder(folder).undo()
    assert read_text(toml) == TABLE.replace('"X"', '"Y"')


def test_a_step_whose_setting_the_user_changed_stays_with_its_file(folder):
    toml = make(folder, TABLE.encode())
    model = write(folder)["model"]
    toml.write_text(edited := toml.read_text().replace("openvino", "mine"))
    assert TunedFolder(folder).undo() == ["m"]
    assert toml.read_text() == edited
    assert (folder / model).exists()


def test_the_original_is_found_without_the_record(folder):
    make(folder, TABLE.encode())
    model = write(folder)["model"]
    (folder / ".tune.json").unlink()
    assert TunedFolder(folder).original_model(model) == "model.onnx"
    with pytest.raises(InvalidArgumentError, match="nothing to undo"):
        TunedFolder(folder).undo()


def test_undo_refuses_once_the_original_is_gone(folder):
    make(folder, TABLE.encode())
    model = write(folder)["model"]
    (folder / "model.onnx").unlink()
    with pytest.raises(InvalidArgumentError, match=r"model\.onnx, which is missing"):
        TunedFolder(folder).undo()
    assert (folder / model).exists()


def test_an_edit_during_the_search_is_not_overwritten(folder):
    toml = make(folder, TABLE.encode())
    opened = TunedFolder(folder)
    toml.write_text(TABLE + "# New.\n")
    with pytest.raises(InvalidArgumentError, match="changed meanwhile"):
        opened.write({"m": KEYS}, {})
    assert names(folder) == {"model.onnx", "pipeline.toml"}
