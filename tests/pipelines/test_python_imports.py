"""A Python step imports the other files of its folder."""

import gc
import sys
import traceback

import pytest

import lodserve
from lodserve_server import load_pipeline
from lodserve_server.pipelines import loading
from support.pipelines import RESOURCES, write_pipeline

PIPELINE = """
inputs.X = "int64"
steps.f = { python = "steps.py:f", inputs.x = "X" }
outputs.Out = "f"
"""


def write(folder, files, text=PIPELINE):
    write_pipeline(folder, text)
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return folder


def answer(pipeline, x=1):
    return pipeline.run({"X": [x]})["Out"].data.tolist()


@pytest.mark.parametrize(
    ("statement", "value"),
    [
        ("import helper", "helper.N"),
        ("from helper import *", "N"),
        ("from . import helper", "helper.N"),
        ("import tools", "tools.N"),
        ("import tools.deep.most", "tools.deep.most.N"),
        ("import tools.deep.most as most", "most.N"),
        ("from tools.deep import most", "most.N"),
        ("from importlib import import_module", "import_module('.helper', __package__).N"),
        ("import tools, importlib.resources as r", "int((r.files(tools) / 'n.txt').read_text())"),
    ],
)
def test_each_pipeline_imports_its_own_siblings(tmp_path, monkeypatch, statement, value):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    files = {
        "steps.py": f"{statement}\ndef f(x): return [{value}]",
        "tools/__init__.py": "from .deep.most import N",
        "tools/deep/most.py": "from helper import N",
    }
    pipelines = [
        load_pipeline(
            write(tmp_path / f"p{n}", files | {"helper.py": f"N = {n}", "tools/n.txt": str(n)})
        )
        for n in (1, 2)
    ]
    assert [answer(each) for each in pipelines] == [[1], [2]]
    assert not list(tmp_path.rglob("__pycache__"))
    assert not {"helper", "tools"} & sys.modules.keys()


def test_a_late_import_gives_the_files_as_they_were_loaded(tmp_path):
    step = "def f(x):\n if not x.data[0]: return [0]\n import tools.late\n return [tools.late.N]"
    old = load_pipeline(write(tmp_path, {"steps.py": step, "tools/late.py": "N = 1"}))
    new = load_pipeline(write(tmp_path, {"tools/late.py": "N = 2"}))
    (tmp_path / "tools/late.py").unlink()
    assert (answer(old), answer(new)) == ([1], [2])


def test_steps_in_subfolders_have_their_own_siblings_and_share_the_top_ones(tmp_path):
    text = """
        inputs.X = "int64"
        steps.a = { python = "a/steps.py:f", inputs.x = "X" }
        steps.b = { python = "my-b/steps.py:f", inputs.x = "a" }
        steps.c = { python = "../c.1/steps.py:f", inputs.x = "b" }
        outputs.Out = "c"
    """
    step = "import helper, top\ntop.seen.append(helper.N)\ndef f(x): return top.seen"
    files = {"a/steps.py": step, "my-b/steps.py": step, "top.py": "seen = []"}
    files |= {"a/helper.py": "N = 1", "my-b/helper.py": "N = 2", "../c.1/helper.py": "N = 3"}
    files["../c.1/steps.py"] = "import helper\ndef f(x): return [*x.data, helper.N]"
    assert answer(load_pipeline(write(tmp_path / "p", files, text))) == [1, 2, 3]


def test_an_installed_module_keeps_its_name_with_a_warning(tmp_path):
    step = "import json\nfrom . import json as own\ndef f(x): return [json.loads('4'), own.N]"
    write(tmp_path, {"steps.py": step, "json.py": "N = 5"})
    assert answer(load_pipeline(tmp_path)) == [4, 5]
    (warning,) = loading.load_pipeline(tmp_path, RESOURCES).findings.warnings
    assert "`import json` gives the installed module" in warning


def test_a_siblings_objects_can_be_pickled(tmp_path):
    step = "import pickle, helper\ndef f(x): return [pickle.loads(pickle.dumps(helper.Box(3))).n]"
    helper = "import dataclasses\n@dataclasses.dataclass\nclass Box:\n n: 'int'"
    assert answer(load_pipeline(write(tmp_path, {"steps.py": step, "helper.py": helper}))) == [3]


def test_a_traceback_names_the_folder(tmp_path):
    files = {"steps.py": "from helper import f", "helper.py": "def f(x): return [[7][x.data[0]]]"}
    with pytest.raises(lodserve.InternalError) as raised:
        answer(load_pipeline(write(tmp_path / "mine", files)))
    assert 'mine/helper.py", line 1' in "".join(traceback.format_exception(raised.value))


def test_a_version_that_is_dropped_leaves_no_module(tmp_path):
    write(tmp_path, {"steps.py": "from tools.a import f", "tools/a.py": "def f(x): return x"})
    before = set(sys.modules)
    pipeline = load_pipeline(tmp_path)
    own = {name for name in sys.modules.keys() - before if name.startswith("lodserve_pipeline_")}
    assert len(own) == 4
    del pipeline
    gc.collect()
    assert not own & sys.modules.keys()
