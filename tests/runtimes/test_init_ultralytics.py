"""`init` reads the metadata of Ultralytics' ncnn, OpenVINO and LiteRT exports."""

import json
import zipfile

import numpy as np
import pytest
import yaml

from lodserve_server import load_pipeline
from lodserve_server.runtimes.openvino_library import import_openvino
from support.detect import PHOTOS
from support.ultralytics import (
    FRAMES,
    METADATA,
    assert_found,
    compare,
    dense_head,
    finished_rows,
    init,
    stored,
)

from .tflite_files import tensor, write_model

POSE = METADATA | {"task": "pose", "kpt_shape": [2, 3]}


@pytest.mark.parametrize("task", ["detect", "end_to_end", "pose", "classify"])
def test_an_openvino_folder(workloads, tmp_path, task):
    openvino = import_openvino()
    graph = openvino.Core().read_model(workloads / f"yolo/{task}.onnx")
    entries = graph.get_rt_info("framework").value
    names, results = stored(workloads, task)
    entries = {key: yaml.safe_load(str(entries[key])) for key in entries.keys() - {"names"}}
    # A new graph has none of the ONNX file's metadata, so only the YAML file can be read.
    bare = openvino.Model(graph.get_results(), graph.get_parameters())
    folder = tmp_path / "best_openvino_model"
    openvino.save_model(bare, folder / "best.xml", compress_to_fp16=False)
    entries |= {"names": dict(enumerate(names)), "args": {}}
    (folder / "metadata.yaml").write_text(yaml.safe_dump(entries))
    init(folder, tmp_path / "p")
    photos = [(workloads / name).read_bytes() for name in PHOTOS]
    out = load_pipeline(tmp_path / "p").run({"Image": photos})
    for image, wanted in enumerate(results):
        compare(out, image, wanted, names)


def test_an_ncnn_folder_whose_model_leaves_its_size_open(tmp_path):
    head = dense_head(3).astype(np.float32)
    layers = [
        "Input in0 0 1 in0",
        "Convolution zeros 1 1 in0 zeros 0=1 1=1 6=3",
        "Reshape flat 1 1 zeros flat 0=2048",  # Like a real export's grid, it fits only imgsz.
        "Reduction sum 1 1 flat sum 0=0 1=1",
        f"MemoryData head 0 1 head 0={head.shape[1]} 1={head.shape[0]}",
        "BinaryOp add 2 1 head sum out0 0=0",
    ]
    (folder := tmp_path / "best_ncnn_model").mkdir()
    (folder / "model.ncnn.param").write_text("\n".join(["7767517", "6 6", *layers, ""]))
    (folder / "model.ncnn.bin").write_bytes(bytes(16) + head.tobytes())
    (folder / "metadata.yaml").write_text(yaml.safe_dump(POSE))
    init(folder, tmp_path / "p")
    assert_found(load_pipeline(tmp_path / "p").run({"Image": FRAMES}), 3)
    init(folder, tmp_path / "raw", "--raw")
    out = load_pipeline(tmp_path / "raw").run({"in0": np.zeros((1, 3, 32, 64), np.float32)})
    np.testing.assert_array_equal(out["out0"].data[0], head)


def write_tflite(path, head, entries):
    """The model's weights are zeros, and its bias is `head`."""
    tensors = [
        tensor("images", "float32", (1, 32, 64, 3)),
        tensor("weights", "float32", (head.size, 6144), data=np.zeros((head.size, 6144))),
        tensor("bias", "float32", (head.size,), data=head),
        tensor("flat", "float32", (1, head.size)),
    ]
    write_model(path, "FULLY_CONNECTED", tensors, reshaped=(1, *head.shape))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("metadata.json", json.dumps(entries))
    return path


@pytest.mark.parametrize("is_end_to_end", [False, True])
def test_a_tflite_has_its_metadata_inside_and_normalised_coordinates(tmp_path, is_end_to_end):
    box, point = [64, 32, 64, 32], [64, 32, 1]
    head = dense_head(3)[:, -8:] / np.array([*box, 1, 1, 1, *point, *point])[:, None]
    if is_end_to_end:
        head = finished_rows(3)[:5] / [*box, 1, 1, *point, *point]
    model = write_tflite(tmp_path / "m.tflite", head, POSE | {"end2end": is_end_to_end})
    init(model, tmp_path / "p")
    assert_found(load_pipeline(tmp_path / "p").run({"Image": FRAMES}), 3)


def test_a_tflite_in_pixels_gets_a_note(tmp_path):
    model = write_tflite(tmp_path / "m.tflite", dense_head()[:, -8:], METADATA)
    assert "they are not shares of the input's size" in init(model, tmp_path / "p")
