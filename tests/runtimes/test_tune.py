"""`lodserve tune` as a user runs it. A plug-in supplies candidates with known faults."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from lodserve_server.cli import main
from lodserve_server.cli.samples import Samples
from lodserve_server.cli.tuning import candidates, choice
from lodserve_server.cli.tuning.agreement import Agreement
from lodserve_server.cli.tuning.candidates import Candidate, Runtime, candidates_for
from lodserve_server.cli.tuning.child import Child, ChildError
from lodserve_server.cli.tuning.conversions import restore_ports, rounded_kernels
from lodserve_server.cli.tuning.trial import Shapes, Trial
from lodserve_server.runtimes.model import ModelOptions, Uninterrupted
from lodserve_server.runtimes.opening import open_model
from support.pipelines import RESOURCES, load, onnx_model, scaling_model, write_pipeline

PLUG_IN = """
import os, pathlib, time
from lodserve_server.runtimes.model import Model, ModelPort

class Toy(Model):
    suffixes = (".toy",)
    precisions = tuple(os.environ["TOY_PRECISIONS"].split())
    inputs, outputs = [ModelPort("x", "float32", (-1, 2))], [ModelPort("y", "float32", (-1, 2))]

    def __init__(self, path, options):
        self.precision = options.precision
        if self.precision == "crash":
            os.kill(os.getpid(), 9)
        if self.precision == "hang":
            pathlib.Path(__file__).with_name("hanging").write_text(str(os.getpid()))
            time.sleep(100)

    def measure(self, feeds):
        return 64 << 20

    def run(self, feeds, run):
        time.sleep({"float32": 0.02, "quick": 0.004}.get(self.precision, 0))
        return [feeds["x"] * (3 if self.precision == "wrong" else 2)]
"""
HEAD = '[inputs]\nX = { type = "float32", shape = [-1, 2] }\n'
ONE_STEP = HEAD + '[steps.a]\nmodel = "a.toy"\ninput = "X"\n[outputs]\nOut = "a"\n'
TWO_STEPS = f"""{HEAD}
[steps.a]
model = "a.toy"  # The first.
input = "X"

[steps.own]
python = "own.py:same"
inputs.x = "a"

[steps.b]
model = "a.toy"
input = "own"

[outputs]
Out = "b"
"""
SAMPLES = [word for n in range(6) for word in ("--input", f"X=[[{n},1.5]]")]


@pytest.fixture
def start(tmp_path):
    """Starts the command with the plug-in installed, and with a temporary folder of its own."""
    site = tmp_path / "site"
    (site / "toy-1.dist-info").mkdir(parents=True)
    (site / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    (site / "toy-1.dist-info/entry_points.txt").write_text("[lodserve.runtimes]\ntoy = toy:Toy\n")
    (site / "toy.py").write_text(PLUG_IN)
    (tmp_path / "scratch").mkdir()

    def start(precisions, *words):
        paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        own = {"PYTHONPATH": paths, "TOY_PRECISIONS": precisions, "TMPDIR": tmp_path / "scratch"}
        command = [sys.executable, "-m", "lodserve_server", "tune", *words, "--json"]
        return subprocess.Popen(command, env=os.environ | own, stdout=subprocess.PIPE)

    return start


def report_of(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(output)


def rows_of(step):
    return {each["name"]: each for each in step["candidates"]}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def tune(*words):
    return CliRunner(catch_exceptions=False).invoke(main, ["tune", *map(str, words)])


def test_a_wrong_candidate_loses_and_a_crash_costs_only_its_row(tmp_path, start):
    folder = write_pipeline(tmp_path / "p", ONE_STEP, a_toy=b"")
    before = contents(folder)
    report = report_of(start("float32 crash wrong quick", folder, *SAMPLES))
    rows = rows_of(report["steps"][0])
    assert report["steps"][0]["winner"] == "toy quick"
    assert not rows["toy wrong"]["passes"]
    assert rows["toy wrong"]["error"] is None
    assert "crashed" in rows["toy crash"]["error"]
    assert report["samples"] == {"judging": 3, "calibration": 3}
    assert any("too few samples" in warning for warning in report["warnings"])
    assert contents(folder) == before
    assert not contents(tmp_path / "scratch")


def test_each_step_is_tuned_written_and_undone(tmp_path, start):
    own = "def same(x):\n    return x\n"
    folder = write_pipeline(tmp_path / "p", TWO_STEPS, a_toy=b"", own_py=own)
    before, text = contents(folder), (folder / "pipeline.toml").read_text()
    assert report_of(start("float32 quick", folder, *SAMPLES, "--write"))["written"]
    tuned = (folder / "pipeline.toml").read_text()
    assert tuned.count('precision = "quick"\n') == 2
    assert tuned.replace('precision = "quick"\n', "") == text
    report_of(start("float32 quick", folder, "--undo"))
    assert contents(folder) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(tmp_path, start, number):
    folder, mark = write_pipeline(tmp_path / "p", ONE_STEP, a_toy=b""), tmp_path / "site/hanging"
    before = contents(folder)
    with start("float32 hang", folder, *SAMPLES, "--write") as process:
        while not (mark.exists() and mark.read_text()):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(number)
    assert process.returncode
    assert not Path("/proc", mark.read_text()).exists()
    assert contents(folder) == before
    assert not contents(tmp_path / "scratch")


def test_a_hang_ends_at_the_time_limit(tmp_path):
    with Child(tmp_path, 0.2) as child, pytest.raises(ChildError, match=r"more than 0\.2 s"):
        child.run(time.sleep, 100)


def convolution(shape=("N", 3, "H", "W")):
    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    nodes = [("Conv", ["x", "w"], "c", {}), ("GlobalAveragePool", ["c"], "y", {})]
    ports = {"x": ("float32", shape)}, {"y": ("float32", [shape[0], 4, 1, 1])}
    return onnx_model(nodes, *ports, w=weights)


def array_pipeline(folder, model):
    example = np.ones((1, 3, 4, 4)).tolist()
    text = f'[inputs]\nX = {{ type = "float32", shape = [-1, 3, -1, -1], example = {example} }}'
    text += '\n[steps.m]\nmodel = "model.onnx"\ninput = "X"\n[outputs]\nOut = "m"\n'
    return write_pipeline(folder, text, model_onnx=model)


@pytest.fixture
def only_onnx_runtime(monkeypatch):
    monkeypatch.setattr(candidates, "is_installed", lambda name: name == "onnxruntime")


@pytest.mark.usefixtures("only_onnx_runtime")
def test_a_real_model_is_mended_and_quantised(tmp_path):
    model = onnx.load_from_string(convolution())
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [4, 3, 3, 3]))
    folder = array_pipeline(tmp_path / "p", model.SerializeToString())
    (tmp_path / "samples").mkdir()
    for n, sample in enumerate(np.random.default_rng(1).normal(size=(8, 1, 3, 8, 8))):
        np.save(tmp_path / f"samples/{n}.npy", sample.astype(np.float32))

    report = json.loads(tune(folder, "--input", f"X={tmp_path}/samples", "--json").stdout)
    rows = rows_of(report["steps"][0])
    assert rows["onnxruntime float32, mended file"]["agreement"][0]["value"] > 0.99999
    assert 0.9 < rows["onnxruntime int8"]["agreement"][0]["value"] < 0.9999
    assert any("[openvino]" in note for note in report["notes"])

    # Two copies of a sample are one sample.
    text = tune(folder, *["--input", f"X={tmp_path}/samples/0.npy"] * 2).stdout
    assert "int8 was not tried" in text
    assert "onnxruntime int8" not in text


def test_rounding_keeps_the_sum_of_each_kernel():
    weights = np.random.default_rng(0).normal(size=(4, 50, 3, 3)).astype(np.float32)
    step = abs(weights).max((1, 2, 3), keepdims=True) / 127
    levels = rounded_kernels(weights, 127) / step
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-3)
    np.testing.assert_allclose(abs(levels).max((1, 2, 3)), 127, atol=1e-3)
    assert abs(levels - weights / step).max() < 1
    assert abs((levels - weights / step).sum((2, 3))).max() < 0.501


IMAGE_PIPELINE = """
[inputs]
Image = "image"
[attrs]
size = [8, 8]
[steps.prepare]
op = "prepare_image"
Image = "Image"
size = {size}
[steps.m]
model = "model.onnx"
input = "prepare"
{more}
[outputs]
Out = "m"
"""


def certain_shape(folder, word):
    with Child(folder.parent, 60) as child:
        child.create(Trial, folder, (folder / "pipeline.toml").read_text(), RESOURCES)
        (sample,), _ = child.call(Trial.save_samples, Samples([word]), folder.parent)
        return child.call(Trial.shapes, "m", sample).certain["x"]


@pytest.mark.parametrize(
    ("size", "more", "shape"),
    [
        ("[8, 6]", "", [1, 3, 8, 6]),
        ("[8, 6]", "split = false", [-1, 3, -1, -1]),
        ('"$size"', "", [-1, 3, -1, -1]),
    ],
)
def test_a_shape_is_fixed_only_if_no_request_can_change_it(tmp_path, size, more, shape):
    text = IMAGE_PIPELINE.format(size=size, more=more)
    folder = write_pipeline(tmp_path / "p", text, model_onnx=convolution())
    np.save(tmp_path / "image.npy", np.zeros((9, 9, 3), np.uint8))
    assert certain_shape(folder, f"Image={tmp_path}/image.npy") == shape


def test_ncnn_is_tried_once_its_converter_is_there(monkeypatch):
    runtimes = {"ncnn": Runtime((".param",), ("float32",), ("shapes", "outputs"))}
    shapes, notes = Shapes({"x": [-1, 3]}, {"x": [1, 3]}, ["z", "y"]), []
    default = {"model": "model.onnx", "runtime": "onnxruntime"}
    monkeypatch.setattr(candidates, "is_installed", lambda name: True)
    monkeypatch.setattr(candidates, "find_pnnx", lambda: None)
    assert not list(candidates_for(default, runtimes, ["ncnn"], shapes, notes.append))
    assert "pip install --no-deps pnnx" in notes[0]
    monkeypatch.setattr(candidates, "find_pnnx", lambda: "pnnx")
    (found,) = candidates_for(default, runtimes, ["ncnn"], shapes, notes.append)
    assert (found.keys["shapes"], found.keys["outputs"]) == ({"x": [1, 3]}, ["z", "y"])


def test_a_model_converted_to_ncnn_gets_the_names_and_shapes_of_its_source(tmp_path):
    pytest.importorskip("ncnn")
    param = tmp_path / "m.param"
    # Both blobs are [1, 8, 2]. That 1 is the batch in out0, and a channel in out1.
    layers = "Input in0 0 1 in0\nReshape r 1 1 in0 1 0=2 1=8 2=1\nSplit s 1 2 1 out0 out1\n"
    param.write_text(f"7767517\n3 4\n{layers}")
    param.with_suffix(".bin").touch()
    wanted = {"rows": [1, 8, 2], "mask": [1, 1, 8, 2]}
    nodes = [("Reshape", ["x", f"{name}_shape"], name, {}) for name in wanted]
    ports = {"x": ("float32", [1, 16])}, {name: ("float32", s) for name, s in wanted.items()}
    source = onnx_model(nodes, *ports, **{f"{n}_shape": np.array(s) for n, s in wanted.items()})
    restore_ports(param, onnx.load_from_string(source).graph, {"x": [1, 16]})

    model = open_model(param, ModelOptions(shapes={"x": (1, 16)}, outputs=tuple(wanted)))
    x = np.arange(16, dtype=np.float32)[None]
    results = model.run({"x": x}, Uninterrupted())
    assert [each.tolist() for each in results] == [x.reshape(s).tolist() for s in wanted.values()]


@pytest.mark.parametrize(
    ("rounds", "best"),
    [
        ([[10] * 4, [9.7] * 4], 0),
        ([[10] * 4, [5, 12, 5, 12]], 0),
        ([[10] * 4, [11] * 4], 0),
        ([[10] * 4, [9] * 4, [6, 6, 30, 6]], 2),
    ],
)
def test_only_a_clear_gain_wins(rounds, best):
    timed = [Candidate("", {}, seconds=float(np.median(r)), rounds=r) for r in rounds]
    assert choice.winner(timed, timed[:1]) is timed[best]


@pytest.mark.parametrize(("seconds", "best"), [(5.1, "exact"), (5.2, "lossy")])
def test_a_tie_in_time_goes_to_the_better_agreement(seconds, best):
    rows = {"default": (10, 1.0), "lossy": (5, 0.951), "exact": (seconds, 0.99999)}
    timed = [
        Candidate(name, {}, seconds=s, rounds=[s] * 4, agreements=[Agreement("y", "values", a, 0)])
        for name, (s, a) in rows.items()
    ]
    assert choice.winner(timed, timed[:1]).title == best


def test_a_winner_is_never_shown_as_slower_than_the_default():
    default = Candidate("", {}, rounds=[10, 10, 10, 20, 20])
    other = Candidate("", {}, rounds=[9, 9, 15, 18, 18])
    assert choice.winner([default, other], [default]) is other
    assert choice.paired_seconds(default, default) == 10
    assert choice.paired_seconds(other, default) == pytest.approx(9)


def test_a_current_setting_that_is_slower_than_the_default_gives_way():
    current, default, other = (Candidate("", {}, seconds=s, rounds=[s] * 4) for s in (20, 10, 9.9))
    assert choice.winner([current, default, other], [current, default]) is default


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + '[steps.a]\nop = "softmax"\nX = "X"\n[outputs]\nOut = "a"', "has no model step"),
        (ONE_STEP, "no file 'a.toy'"),
        (ONE_STEP.replace('"a.toy"', "3"), "malformed"),
        (ONE_STEP + "=", "not valid TOML"),
    ],
)
def test_a_pipeline_that_cannot_be_tuned_gets_the_reason(tmp_path, text, message):
    result = tune(write_pipeline(tmp_path / "p", text), *SAMPLES)
    assert result.exit_code == 1
    assert message in result.stderr


def test_a_bad_sample_is_named(tmp_path):
    text = ONE_STEP.replace("a.toy", "a.onnx")
    folder = write_pipeline(tmp_path / "p", text, a_onnx=scaling_model(2))
    assert load(folder)({"X": [[1.0, 2.0]]})["Out"].data.tolist() == [[2, 4]]
    assert "X=[[1,2,3]]: " in tune(folder, "--input", "X=[[1,2,3]]").stderr


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tomlkit", None)
    assert "extra [tune]" in tune(tmp_path, *SAMPLES).stderr
