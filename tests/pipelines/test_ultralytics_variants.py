"""`init` on the ways that Ultralytics' exports differ, with models built on the spot."""

import json
import tomllib

import numpy as np
import pytest
from onnx import helper, load_from_string

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server import load_pipeline
from lodserve_server.cli.starting.draft import Draft, quoted
from support.pipelines import onnx_model
from support.ultralytics import (
    FRAMES,
    METADATA,
    NAMES,
    assert_found,
    dense_head,
    finished_rows,
    init,
)


def write_model(path, head, /, *, shape=(1, 3, 32, 64), dtype="float32", **entries):
    """The model gives `head` for each image. An entry of None is left out of the metadata."""
    nodes = [
        ("ReduceMax", ["images", "axes"], "most", {"keepdims": 0}),
        ("Reshape", ["most", "column"], "each", {}),
        ("Mul", ["each", "zero"], "zeros", {}),
        ("Add", ["zeros", "head"], "output0", {}),
    ]
    sizes = head.shape if isinstance(shape[2], int) else ["a", "b"][: head.ndim]
    ports = {"images": (dtype, shape)}, {"output0": (dtype, [shape[0], *sizes])}
    constants = {"axes": [1, 2, 3], "column": [-1] + [1] * head.ndim, "zero": np.zeros(1, dtype)}
    model = load_from_string(onnx_model(nodes, *ports, **constants, head=head.astype(dtype)))
    given = {key: str(value) for key, value in (METADATA | entries).items() if value is not None}
    helper.set_model_props(model, given)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def start(tmp_path):
    def start(head, /, *flags, fails=False, **entries):
        model = write_model(tmp_path / "m.onnx", head, **entries)
        said = init(model, tmp_path / "p", *flags, fails=fails)
        return (None if fails else load_pipeline(tmp_path / "p")), said

    return start


@pytest.mark.parametrize(
    "ports",
    [
        {"shape": ("N", 3, "H", "W")},
        {"shape": (2, 3, 32, 64)},
        {"dtype": "float16"},
        {"shape": (1, 1, 32, 64), "channels": 1},
    ],
    ids=["dynamic", "batch of 2", "half", "grey"],
)
@pytest.mark.parametrize("head", [dense_head, finished_rows])
def test_any_input_goes_with_any_head(start, head, ports):
    entries = {"task": "pose", "kpt_shape": [2, 3], "end2end": head is finished_rows}
    pipeline, _ = start(head(3), **entries, **ports)
    assert_found(pipeline.run({"Image": FRAMES}), 3)


@pytest.mark.parametrize(
    ("head", "entries"),
    [(dense_head, {}), (dense_head, {"end2end": True}), (finished_rows, {"args": {"nms": True}})],
    ids=["dense", "end-to-end fell back to dense", "NMS inside"],
)
def test_keypoints_without_scores_get_ones(start, head, entries):
    pipeline, said = start(head(2), task="pose", kpt_shape=[2, 2], **entries)
    assert_found(pipeline.run({"Image": FRAMES}), 2)
    assert ("NMS is inside" in said) == (head is finished_rows)


def test_the_files_lines_fit_a_page(start, tmp_path):
    start(dense_head(3), "--track", task="pose", kpt_shape=[2, 3])
    text = (tmp_path / "p/pipeline.toml").read_text()
    assert "# reduce = true" in text
    assert max(map(len, text.splitlines())) <= 100
    name = "a  # " * 30
    draft = Draft(set(), outputs={"Out": quoted(name)})
    assert tomllib.loads(draft.text())["outputs"] == {"Out": name}


def test_an_older_end_to_end_export_is_known_by_its_shape(start):
    assert_found(start(finished_rows())[0].run({"Image": FRAMES}))


def test_a_request_sets_the_thresholds_and_the_zone(start):
    pipeline, _ = start(dense_head())

    def scores(**attrs):
        return (pipeline.run({"Image": FRAMES[0]}, attrs)["Out"].data[:, 1] * 16).tolist()

    assert scores() == [14, 8]
    assert scores(nms_threshold=0.95) == [14, 12, 8]
    assert scores(score_threshold=0.1) == [14, 8, 2]
    assert scores(classes=["hard hat"], keep_top_k=1) == [8]
    lower_left = [0, 40, 64, 40, 64, 64, 0, 64]
    assert scores(zone=lower_left) == []
    assert scores(zone=lower_left, anchor="bottom_center") == [14]
    with pytest.raises(InvalidArgumentError, match="did you mean 'hard hat'"):
        scores(classes=["hardhat"])


@pytest.mark.parametrize(
    ("values", "entries"),
    [
        ([0.125, 0.25, 0.75], {"description": "Ultralytics rtdetr-l model trained on coco.yaml"}),
        ([0.75, 2], {"head": "RTDETRDecoder"}),
        ([0.125, 0.75], {"head": "RTDETRDecoder", "names": {0: "a", 1: NAMES[2]}}),
        ([0.75, 1], {"head": "RTDETRDecoder", "names": {0: "a", 1: NAMES[2]}}),
    ],
)
def test_rt_detr_is_stretched_and_normalised(start, values, entries):
    head = np.zeros((20, 4 + len(values)))
    head[7] = [0.5, 0.25, 0.5, 0.25, *values]
    out = start(head, **entries)[0].run({"Image": np.zeros((80, 40, 3), np.uint8)})
    assert out["Out"].data[:, 1:].tolist() == [[0.75, 10, 10, 30, 30]]
    assert out["Labels"].data.tolist() == [NAMES[2]]


def test_a_half_precision_classifier(start):
    pipeline, _ = start(np.array([0.25, 0.625, 0.125]), task="classify", dtype="float16")
    out = pipeline.run({"Image": FRAMES}, {"k": 2})
    assert out["Labels"].data.tolist() == [[NAMES[1], NAMES[0]]] * 3
    assert out["Scores"].data.tolist() == [[0.625, 0.25]] * 3


def test_raw_gives_the_models_own_tensors(start, tmp_path):
    out = start(dense_head(), "--raw")[0].run({"images": np.zeros((1, 3, 32, 64), np.float32)})
    np.testing.assert_array_equal(out["output0"].data[0], dense_head())
    assert not (tmp_path / "p/labels.json").exists()


@pytest.mark.parametrize("names", [METADATA["names"], None])
def test_labels_replace_the_exports_names(start, tmp_path, names):
    (labels := tmp_path / "mine.txt").write_text("ant\nbee\ncat\n")
    pipeline, _ = start(dense_head(), "--labels", labels, names=names)
    assert pipeline.run({"Image": FRAMES[0]}, {"classes": "bee"})["Labels"].data.tolist() == ["bee"]


def test_too_few_labels_write_nothing(start, tmp_path):
    (labels := tmp_path / "mine.txt").write_text("ant\nbee\n")
    _, said = start(finished_rows(), "--labels", labels, fails=True)
    assert "has 2 labels, but the model has 3 classes" in said
    assert not (tmp_path / "p").exists()


def test_the_labels_are_still_counted_after_an_edit(start, tmp_path):
    start(dense_head(3), task="pose", kpt_shape=[2, 3])
    (tmp_path / "p/labels.json").write_text(json.dumps([*NAMES, "more"]))
    with pytest.raises(InvalidArgumentError, match="chooses among 3 classes"):
        load_pipeline(tmp_path / "p")


def test_other_labels_in_the_folder_are_kept(start, tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/labels.json").write_text("[]")
    assert "labels.json already exists" in start(dense_head(), fails=True)[1]
    assert [file.read_text() for file in (tmp_path / "p").iterdir()] == ["[]"]


@pytest.mark.parametrize(
    ("head", "entries", "reason"),
    [
        (dense_head(), {"task": "depth"}, "unknown task 'depth'"),
        (dense_head(), {"task": None}, "it names no task"),
        (dense_head(), {"names": "{0: cat"}, "is not a Python literal"),
        (dense_head(), {"names": {1: "a", 2: "b", 3: "c"}}, "must name each class from 0"),
        (dense_head(), {"names": None}, "give them with --labels"),
        (dense_head(), {"names": ["a", "b"]}, "detect with 2 classes gives [N, 6, M]"),
        (dense_head(), {"imgsz": [0, 3]}, "must be two sizes"),
        (dense_head(), {"task": "classify"}, "not one output of rank 2"),
        (dense_head(3), {"task": "pose"}, "pose needs a kpt_shape"),
        (dense_head()[:6].T, {"names": ["a", "b"]}, "detect with 2 classes"),
        (dense_head() / 64, {}, "so they are not pixels"),
    ],
)
def test_odd_metadata_gets_a_note_and_the_models_own_outputs(start, head, entries, reason):
    pipeline, said = start(head, **entries)
    assert "metadata is not used" in said
    assert reason in said
    assert list(pipeline.run({"Image": FRAMES[0]})) == ["output0"]


def test_track_adds_ids(start, tmp_path):
    assert "--track needs a detector" in start(dense_head(), "--track", "--raw", fails=True)[1]
    assert not (tmp_path / "p").exists()
    out = start(dense_head(), "--track")[0].run({"Image": [FRAMES[0]] * 3})
    assert out["TrackIds"].data.tolist() == [1, 2] * 3
    written = tomllib.loads((tmp_path / "p/pipeline.toml").read_text())
    assert written["steps"]["track"] == {"track": written["outputs"]["Out"]["from"]}
