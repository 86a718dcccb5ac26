"""`lodserve check`, `init`, and what `call` and `status` do for pipelines."""

import json
import shlex
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from lodserve_server import load_pipeline
from lodserve_server.cli import main
from support.pipelines import load, onnx_model, scaling_model, write_pipeline
from support.server import Server

STEP = """
[inputs]
X = { type = "float32", shape = [-1, 2] }
[steps.own]
python = "steps.py:f"
inputs = { x = "X" }
[outputs]
Out = "own"
"""
ECHO = """
[inputs]
Queries = "string"
Passages = { type = "string", lod_levels = 1 }
[steps.own]
python = "steps.py:f"
inputs = { x = "Passages" }
[outputs]
Queries = "Queries"
Passages = "own"
"""
FINDER = """
[inputs]
Image = "image"
[steps.own]
python = "steps.py:f"
inputs = { images = "Image" }
outputs = ["Out", "Labels"]
[outputs]
Out = "own.Out"
Labels = "own.Labels"
"""
BOX_AROUND_WHITE = """
import numpy as np
from lodserve import Tensor

def f(images):
    places = [np.nonzero(image.data[..., 0] > 128) for image in images]
    rows = [[3, 0.75, x.min(), y.min(), x.max(), y.max()] for y, x in places if len(x)]
    lod = [np.cumsum([0, *(len(x) > 0 for _, x in places)])]
    return Tensor(np.float32(rows).reshape(-1, 6), lod), Tensor(["café"] * len(rows), lod)
"""
SAME = "def f(x): return x"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_pipeline(root / "echo", ECHO, steps_py=SAME)
    write_pipeline(root / "finder", FINDER, steps_py=BOX_AROUND_WHITE)
    write_pipeline(root / "lost", STEP)
    with Server("--pipelines", root) as server:
        yield server


@pytest.fixture
def cli(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, *, fails=False):
        runner = CliRunner(env={"LODSERVE_ADDRESS": served.address}, catch_exceptions=False)
        result = runner.invoke(main, shlex.split(line))
        assert result.exit_code == int(fails), result.output
        return result.stdout if "--json" in line else result.output

    return run


def test_check_reports_every_pipeline_and_fails_if_one_does(cli):
    write_pipeline(Path("a"), STEP, steps_py="\ndef f(x):\n    return 1 / 0")
    write_pipeline(Path("b c"), STEP, steps_py="def f(x): print('hi'); return x.data.T")
    bad, good = json.loads(cli("check . --json", fails=True))["pipelines"]
    assert bad["error"] == (
        "a/pipeline.toml: dry run: step own failed: ZeroDivisionError: division by zero "
        "(steps.py, line 3)"
    )
    assert good["steps"][0]["outputs"]["Out"]["shape"] == [2, 1]
    assert "float32 [2, 1]" in cli("check 'b c'")
    Path("empty").mkdir()
    assert "has a pipeline.toml" in cli("check empty", fails=True)


@pytest.mark.parametrize(
    ("old", "new", "code", "cause"),
    [
        ('"own"\n', "\u201cown\u201d\n", SAME, "use straight quotes"),
        ('"own"\n', "own\n", SAME, "'Out = own'; put text in quotes"),
        ('"steps.py', '"code\\steps.py', SAME, "write / in a path"),
        ("[outputs]", "[attrs]", SAME, "[outputs] is missing"),
        ("2] }", "2], example = [1] }", SAME, "input X: example: X has rank 1"),
        ("2] }", "99999, 99999] }", SAME, "more than 268435456 elements"),
        ("2] }", "2], lod_levels = 99 }", SAME, "at most 8"),
        ("[outputs]", '[attrs]\na = { default = "x", minimum = 1 }\n[outputs]', SAME, "numbers"),
        ("", "", "def f(y): return y", "step own: f(y) does not fit"),
        ("", "", "def f(x): pass", "it returned None"),
        ("", "", "def f(x): return {'out': x}", "without Out"),
        ("", "", "async def f(x): return x", "not an async one"),
    ],
)
def test_check_names_the_cause(cli, old, new, code, cause):
    write_pipeline(Path("p"), STEP.replace(old, new), steps_py=code)
    said = cli("check p", fails=True)
    assert "p/pipeline.toml: " in said
    assert cause in said


def copies(**ports):
    nodes = [("Identity", [name], f"/{name}.out", {}) for name in ports]
    return onnx_model(nodes, ports, {f"/{name}.out": port for name, port in ports.items()})


@pytest.mark.parametrize("flag", ["", "--raw"])
@pytest.mark.parametrize(
    ("ports", "images"),
    [
        ({"input.1": ("float32", [1, 3, 8, 6])}, 1),
        ({"a:0": ("float16", ["N", "H", "W", 3]), "a/0": ("float32", ["N", 3, 4, 4])}, 2),
        ({"model": ("int64", [4, "L"]), 'é "\\': ("bool", [7]), "猫": ("float64", [])}, 0),
        ({"x": ("float32", [2, 3, 4, 4]), "Image": ("uint8", None)}, 1),
        ({"text": (object, ["N"])}, 0),
    ],
)
def test_what_init_writes_passes_check(cli, ports, images, flag):
    Path("my net.onnx").write_bytes(copies(**ports))
    cli(f"init 'my net.onnx' {flag}")
    cli("check 'my net'")
    inputs = tomllib.loads(Path("my net/pipeline.toml").read_text())["inputs"]
    assert len(inputs) == len(ports)
    assert list(inputs.values()).count("image") == (0 if flag else images)


def test_init_finds_a_size_that_the_model_takes_and_copies_its_weights(cli):
    port = ("float32", ["N", 1, "L"])
    kernel = np.ones((1, 1, 9), np.float32)
    model = onnx_model(
        [("Conv", ["x", "k"], "y", {})], {"x": port}, {"y": (port[0], None)}, k=kernel
    )
    onnx.save(
        onnx.load_from_string(model),
        "m.onnx",
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
    )
    cli("init m.onnx")
    assert load(Path("m"))({"x": np.ones((1, 1, 9))})["y"].data.item() == 9


@pytest.mark.parametrize("name", ["pipeline.toml", "model.onnx"])
def test_init_overwrites_nothing(cli, name):
    Path("m.onnx").write_bytes(scaling_model(2))
    Path("m").mkdir()
    Path("m", name).write_text("mine")
    assert "already exists" in cli("init m.onnx", fails=True)
    assert {file.name: file.read_text() for file in Path("m").iterdir()} == {name: "mine"}


@pytest.mark.parametrize(
    ("words", "queries", "lod"),
    [
        ("'Queries=why, then?' Passages=a Passages=b", ["why, then?"], [0, 2]),
        ("""Queries=1 Queries=x=y 'Passages=[["a"],["b"]]'""", ["1", "x=y"], [0, 1, 2]),
        ("""'Queries=["[p]","q"]' 'Passages=[[],["a","b"]]'""", ["[p]", "q"], [0, 0, 2]),
        ("in.json", ["é"], [0, 1, 2]),
    ],
)
@pytest.mark.parametrize("saved", ["out.npz", "out.json"])
def test_strings_are_typed_saved_and_loaded(cli, words, queries, lod, saved):
    Path("in.json").write_text('{"Queries": "é", "Passages": [["a"], ["b"]]}', "utf-8-sig")
    first = json.loads(cli(f"call echo {words} -o {saved} --json"))["tensors"]
    assert first["Queries"]["data"] == queries
    assert (first["Passages"]["data"], first["Passages"]["lod"]) == (["a", "b"], [lod])
    assert json.loads(cli(f"call echo {saved} --json"))["tensors"] == first


def test_long_strings_are_printed_whole(cli):
    text = "déjà vu " * 40
    assert text in cli(f"call echo 'Queries={text}' Passages=a")


def test_draw_puts_boxes_on_upright_images(cli):
    upright = Image.new("RGB", (200, 300))
    upright.save("none.png")
    upright.paste("white", (20, 100, 81, 251))
    exif = Image.Exif()
    exif[274] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("[1] my cat.png", exif=exif)
    said = cli("call finder 'Image=[1] my cat.png' none.png --draw 'o t.png'").splitlines()
    assert said[0] == "[1] my cat.png: 1 detection"
    assert said[2].split() == ["café", "0.750", "20", "100", "80", "250"]
    assert said[3:] == ["none.png: no detections", "Drew o t-0.png", "Drew o t-1.png"]
    drawn = np.asarray(Image.open("o t-0.png"))
    rows, columns = np.nonzero((drawn != np.asarray(upright)).any(axis=2)[110:])
    assert (columns.min(), columns.max(), rows.max() + 110) == (20, 80, 250)
    assert not np.asarray(Image.open("o t-1.png")).any()

    np.save("frame.npy", np.asarray(upright))
    cli("call finder frame.npy --draw frame.png")
    assert np.array_equal(Image.open("frame.png"), drawn)
    assert "would replace the input" in cli("call finder none.png --draw none.png", fails=True)
    assert "must end in" in cli("call finder none.png --draw x.txt", fails=True)
    assert "needs an image" in cli("call softmax 1,2 --draw x.png", fails=True)


def test_a_loaded_pipeline_gives_detections(tmp_path):
    folder = write_pipeline(tmp_path / "finder", FINDER, steps_py=BOX_AROUND_WHITE)
    frames = np.zeros((2, 4, 6, 3), np.uint8)
    frames[1, 1:3, 2:] = 255
    empty, found = load_pipeline(folder).run({"Image": frames}).detections()
    assert (len(empty), found.labels.tolist()) == (0, ["café"])
    assert found.boxes.tolist() == [[2, 1, 5, 2]]


def test_status_shows_pipelines_and_why_one_is_broken(cli):
    rows = {line.split()[0]: line for line in cli("status").split("\n\n")[2].splitlines()}
    assert "ready" in rows["echo"]
    assert "broken" in rows["lost"]
    assert "has no file 'steps.py'" in rows["lost"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'["a",\r\n]', "remove the comma"),
        (b"// mine\n[]", "no comments"),
        (b"['a']", "double quotes"),
        (b"\n", "it is empty"),
        (b'[\n"caf\xe9"]', "line 2 is not UTF-8"),
        (b'["a", ["b"]]', "equally deep"),
    ],
)
def test_a_mistake_in_json_is_named(cli, content, cause):
    Path("in.json").write_bytes(content)
    assert cause in cli("call echo Queries=in.json", fails=True)
