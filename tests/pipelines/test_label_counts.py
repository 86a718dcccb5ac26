"""The labels step at load: the count of classes, and what it settles about the file."""

import numpy as np
import pytest

from lodserve import Client, InvalidArgumentError, Tensor
from lodserve_kernels import run
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.tensor import as_tensors
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.loading import load_pipeline
from support.pipelines import RESOURCES, write_pipeline
from support.server import Server

TOP = """
    inputs.X = { type = "float32", shape = [-1, 3] }
    steps.best = { op = "top_k", X = "X" }
    steps.names = { labels = "labels.txt", input = "best.Indices" }
"""
NMS = """
    inputs.B = { type = "float32", shape = [-1, 5, 4] }
    inputs.S = { type = "float32", shape = [-1, 3, 5] }
    inputs.T = { type = "float32", shape = [-1, 6] }
    steps.best = { op = "matrix_nms", BBoxes = "B", Scores = "S", LIMITS }
    steps.boxes = { op = "map_boxes", X = "best", Transform = "T" }
    steps.names = { labels = "labels.txt", input = "boxes", column = 0 }
""".replace("LIMITS", "score_threshold = 2.0, nms_top_k = 9, keep_top_k = 9")
CTC = """
    inputs.X = { type = "float32", shape = [-1, -1, 6] }
    steps.best = { op = "ctc_greedy_decode", X = "X", blank = 0 }
    steps.names = { labels = "labels.txt", input = "best", join = true }
"""
THREE_CLASSES = [
    TOP,
    NMS,
    NMS.replace("matrix_nms", "multiclass_nms"),
    NMS.replace('input = "boxes"', 'input = "rows"').replace(
        "steps.names",
        'steps.kept = { op = "filter_detections", X = "boxes" }\n'
        'steps.again = { op = "filter_detections", X = "kept" }\n'
        'steps.rows = { op = "gather_rows", X = "kept", Index = "again.Index", axis = 0 }\n'
        "steps.names",
    ),
    NMS.replace('input = "boxes", column = 0', 'input = "flat"').replace(
        "steps.names",
        'steps.cut = { op = "crop", X = "boxes", offsets = [0, 0], shape = [-1, 1] }\n'
        'steps.whole = { op = "cast", X = "cut", out_dtype = "int32" }\n'
        'steps.flat = { op = "reshape", X = "whole", shape = [0] }\n'
        "steps.names",
    ),
    """
    inputs.X = { type = "float32", shape = [-1, 3, 8, 8] }
    attrs.axis = 1
    steps.best = { op = "arg_max", X = "X", axis = "$axis" }
    steps.turned = { op = "transpose", X = "best", axis = [0, 2, 1] }
    steps.names = { labels = "labels.txt", input = "turned" }
    """,
]


def write(folder, text, labels, file_format=2):
    write_pipeline(folder, text + '\noutputs.Out = "names"', labels_txt=labels.encode())
    path = folder / "pipeline.toml"
    path.write_text(path.read_text().replace("format = 1", f"format = {file_format}"))
    return folder


def load(*arguments):
    pipeline = load_pipeline(write(*arguments), RESOURCES)
    dry_run(pipeline)
    return pipeline


def names(pipeline, scores):
    out = pipeline.plan(as_tensors({"X": scores}), {}).run_here()["Out"]
    return out.data.ravel().tolist()


@pytest.mark.parametrize("text", THREE_CLASSES)
def test_the_count_is_compared_with_the_classes(tmp_path, text):
    findings = load(tmp_path, text, "ant\nbee\ncow").findings
    assert findings.warnings == findings.notes == []
    for count in (2, 4):
        labels = "\n".join(["ant", "bee", "cow", "doe"][:count])
        problem = f"labels.txt has {count} labels, but step best chooses among 3 classes"
        (warning,) = load(tmp_path, text, labels, 1).findings.warnings
        assert problem in warning
        with pytest.raises(InvalidArgumentError, match=problem):
            load(tmp_path, text, labels)


def test_a_dry_run_that_meets_a_class_without_a_label_gives_both_counts(tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"has 2 labels, but .* among 3 classes"):
        load(tmp_path, TOP.replace('X = "X"', 'X = "X", k = 3'), "ant\nbee", 1)


def test_a_last_background_class_needs_no_label(tmp_path):
    text = NMS.replace("keep_top_k = 9", "keep_top_k = 9, background_label = 2")
    assert not load(tmp_path, text, "ant\nbee").findings.warnings


@pytest.mark.parametrize(
    "text", [TOP.replace("3]", "-1]"), NMS.replace("column = 0", "column = 2")]
)
def test_a_count_that_is_not_known_is_only_noted(tmp_path, text):
    (note,) = load(tmp_path, text, "\n".join(["ant"] * 77)).findings.notes
    assert "not compared with the 77 labels" in note


@pytest.mark.parametrize(
    ("labels", "keys", "want", "warning"),
    [
        ("0  ant\n2  cow\n3  doe", "", ["ant", "1", "cow"], "numbered from 0 to 3"),
        ("1 bee\n2 cow", "", ["0", "bee", "cow"], None),
        ("5 ants\n10 bees\n20 cows", "", ["5 ants", "10 bees", "20 cows"], None),
        ("1 ant\n2 bee\n3 cow", "", ["1 ant", "2 bee", "3 cow"], "set numbered = true"),
        ("0 ant\n1 bee\ncow", "", ["0 ant", "1 bee", "cow"], "line 3 is not a number"),
        ("0 ant\n1 bee\n2 cow", ", numbered = false", ["0 ant", "1 bee", "2 cow"], None),
        ("0 n/a\n2 n/a\n1 bee", ", numbered = true", ["n/a", "bee", "n/a"], None),
    ],
)
def test_the_count_settles_what_numbers_mean(tmp_path, labels, keys, want, warning):
    text = TOP.replace('Indices"', f'Indices"{keys}')
    pipeline = load(tmp_path, text, labels, 1)
    assert names(pipeline, np.eye(3)) == want
    assert [warning in found for found in pipeline.findings.warnings] == [True] * bool(warning)
    if warning:
        with pytest.raises(InvalidArgumentError, match=warning):
            load(tmp_path, text, labels)


@pytest.mark.parametrize(
    ("labels", "blank", "want"),
    [
        ("a\nb\nc\nd\n", 0, "cab d"),
        ("a\nb\nc\nd\n \n", 0, "cab d"),
        ("a\nb\nc\nd\ne", 0, "cabed"),
        ("\u3000\nb\nc\nd\n", 0, "c\u3000b d"),
        ("<blank>\na\nb\nc\nd\n_", 0, "cab_d"),
        ("a\nb\nc\nd\ne", 5, "dabce"),
    ],
)
def test_a_dictionary_gets_its_blank_and_its_space(tmp_path, labels, blank, want):
    pipeline = load(tmp_path, CTC.replace("blank = 0", f"blank = {blank}"), labels)
    assert names(pipeline, np.eye(6)[None, [3, 3, 0, 1, 2, 5, 4]]) == [want]


def test_a_dictionary_is_completed_after_ctc_align_too(tmp_path):
    text = """
        inputs.X = { type = "float32", shape = [-1, 6], lod_levels = 1 }
        steps.best = { op = "top_k", X = "X" }
        steps.align = { op = "ctc_align", Input = "best.Indices" }
        steps.names = { labels = "labels.txt", input = "align", join = true }
    """
    scores = Tensor(np.eye(6)[[3, 0, 1, 1, 2]], [[0, 5]])
    assert names(load(tmp_path, text, "a\nb\nc\nd"), scores) == ["cab"]


@pytest.mark.parametrize("labels", ["a\nb\nc", "<blank>\na\nb\nc\nd"])
def test_a_dictionary_that_lacks_more_is_refused(tmp_path, labels):
    with pytest.raises(InvalidArgumentError, match=r"among 6 classes.*blank and a final space"):
        load(tmp_path, CTC, labels)


def test_empty_text_keeps_its_dtype(tmp_path):
    nothing = {"B": np.zeros((1, 5, 4)), "S": np.zeros((1, 3, 5)), "T": np.ones((1, 6))}
    pipeline = load(tmp_path / "find", NMS, "ant\nbee\ncow")
    outputs = [pipeline.plan(as_tensors(nothing), {}).run_here()["Out"]]
    assert pipeline.signature.outputs["Out"].dtypes == ("string",)
    window = {"offsets": [0], "shape": [0]}
    with Server("--pipelines", str(tmp_path)) as server, Client(server.address) as client:
        outputs.append(client.run("find", nothing)["Out"])
        for call in (run, client.run):
            outputs.append(call("crop", {"X": ["a"]}, window)["Out"])
            outputs.append(call("transpose", {"X": np.array([], str)}, {"axis": [0]})["Out"])
            assert dtype_name(call("crop", {"X": [b"a"]}, window)["Out"].data) == "bytes"
    assert [(dtype_name(out.data), out.data.size) for out in outputs] == [("string", 0)] * 6
