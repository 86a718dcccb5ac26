"""`lodserve check --input`, and what `check` says besides errors."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from lodserve_server import load_pipeline
from lodserve_server.cli import main
from support.pipelines import write_pipeline

FINDER = """
inputs.Image = { type = "image" }
attrs.floor = 255
steps.find = { python = "steps.py:find", inputs.images = "Image", attrs.floor = "$floor" }
steps.after = { python = "steps.py:after", inputs = { rows = "find", size = "Image.SourceSize" } }
outputs.Out = "after"
"""
STEPS = """
import numpy as np
def find(images, floor): return np.argwhere(images[0].data.min(-1) >= floor)
def after(rows, size): return [1 / (3 - len(rows.data))] * len(rows.data)
"""
PAIRS = """
inputs = { A = "string", B = "string" }
steps.f = { python = "steps.py:f", inputs = { a = "A", b = "B" } }
outputs.Out = "f"
"""


def check(line, *, fails=False):
    result = CliRunner(catch_exceptions=False).invoke(main, ["check", *shlex.split(line)])
    assert result.exit_code == int(fails), result.output
    return json.loads(result.stdout)["pipelines"] if "--json" in line else result.output


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pipeline(Path("all/finder"), FINDER, steps_py=STEPS)
    write_pipeline(
        Path("all/pairs"), PAIRS, steps_py="f = lambda a, b: [0] * len(a.data[0] + b.data[0])"
    )
    Path("photos").mkdir()
    Path("photos/0.txt").write_text("cat")
    for dots in range(4):
        pixels = np.zeros((4, 4), np.uint8)
        pixels[0, :dots] = 255
        Image.fromarray(pixels).save(f"photos/{dots}.PNG" if dots < 3 else "three.png")


def shapes(report):
    return [sample["outputs"]["Out"]["shape"] for sample in report["samples"]]


def test_it_names_the_steps_that_saw_no_rows():
    assert "saw no rows: after. To test them, give other" in check(
        "all/finder --input photos/0.PNG"
    )
    (report,) = check("all/finder --attr floor=256 --json")
    assert report["steps_without_rows"] == ["after"]
    assert (
        report["version"]
        == load_pipeline("all/finder").run({"Image": np.zeros((2, 2), "u1")}).version
    )
    assert report["memory"]["working_bytes"] > 0


def test_each_file_of_a_folder_is_a_sample_for_the_pipelines_that_take_it():
    finder, pairs = check("all --input Image=photos --input Image=photos/1.PNG --json")
    assert shapes(finder) == [[0], [1], [2], [1]]
    assert finder["steps"][-1]["outputs"]["Out"]["shape"] == [1]
    assert finder["steps_without_rows"] == pairs["samples"] == []


def test_inputs_are_paired_in_order():
    (report,) = check("all/pairs --input A=x --input B=photos --input B=horse --json")
    assert shapes(report) == [[4], [6]]


def test_a_sample_that_fails_is_named_and_the_others_run():
    (report,) = check("all/finder --input three.png --input photos/1.PNG --json", fails=True)
    assert report["error"] == (
        "finder: three.png: step after failed: ZeroDivisionError: division by zero "
        "(steps.py, line 4)"
    )
    assert [bool(sample["error"]) for sample in report["samples"]] == [True, False]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("all/finder --input Imag=three.png", "did you mean 'Image'"),
        ("all --input Imag=three.png", "takes 'Imag=three.png'"),
        ("all/finder --input Image=gone.png", "gone.png"),
        ("all/finder --input Image=all", "has no file that the input Image can take"),
        (
            "all/pairs --input A=1 --input A=2 --input B=1 --input B=2 --input B=3",
            "2 for A, 3 for B",
        ),
    ],
)
def test_a_bad_sample_names_the_cause(line, cause):
    assert cause in check(line, fails=True)


def test_warnings_are_shown_and_fail_nothing():
    write_pipeline(Path("all/pairs/new"), PAIRS)
    assert "Warning: new is another pipeline inside" in check("all/pairs")
    assert len(check("all/pairs --json")[0]["warnings"]) == 1
