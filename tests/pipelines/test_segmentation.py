"""Masks from each kind of segment export, and class maps from a real segmenter."""

import shutil

import numpy as np
import pytest
from onnx import helper, load_from_string

from lodserve_server import load_pipeline
from lodserve_server.pipelines.batches import split
from support.detect import PHOTOS
from support.masks import bitmaps, letterbox, to_source
from support.pipelines import onnx_model, write_pipeline
from support.ultralytics import compare, init, stored

# The first prototype is positive in the left half of a 32x64 input, and the second in the top half.
PROTOTYPES = np.float32([[7.5, 3.5]]).reshape(1, 2, 1, 1) - np.indices((8, 16), np.float32)[::-1]
ROWS = [
    [8, 8, 56, 24, 0.9, 0, 1, 0],
    [40, 0, 60, 30, 0.8, 1, 1, 0],  # This mask is empty.
    [8, 8, 56, 24, 0.7, 2, 0, 1],
    [0, 0, 0, 0, 0, 0, 0, 0],
]


def write_export(path, prototypes, **metadata):
    outputs = {"output0": np.float32([ROWS]), "output1": prototypes}
    nodes = [("Identity", [f"{name}_value"], name, {}) for name in outputs]
    ports = {name: ("float32", value.shape) for name, value in outputs.items()}
    values = {f"{name}_value": value for name, value in outputs.items()}
    images = {"images": ("float32", [1, 3, 32, 64])}
    model = load_from_string(onnx_model(nodes, images, ports, **values))
    helper.set_model_props(model, {"task": "segment", "names": "['a', 'b', 'c']", **metadata})
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("metadata", "axes"),
    [({"end2end": "True"}, (0, 1, 2, 3)), ({"args": "{'nms': True}"}, (0, 2, 3, 1))],
    ids=["end to end", "NMS inside, channels last"],
)
def test_an_export_that_gives_rows_has_a_mask_and_a_label_for_each(tmp_path, metadata, axes):
    init(write_export(tmp_path / "m.onnx", PROTOTYPES.transpose(axes), **metadata), tmp_path / "p")
    images = [np.zeros((32 * scale, 64 * scale, 3), np.uint8) for scale in (1, 3)]
    out = load_pipeline(tmp_path / "p").run({"Image": images})
    assert out["Labels"].data.tolist() == ["a", "c"] * 2
    for image, scale in enumerate((1, 3)):
        wanted = np.zeros((2, 32, 64), bool)
        wanted[0, 8:24, 8:32] = wanted[1, 8:16, 8:56] = True
        got = bitmaps(out["Masks"], image, out["SourceSize"].data[image])
        np.testing.assert_array_equal(got, wanted.repeat(scale, 1).repeat(scale, 2))


def test_prototypes_of_other_proportions_are_not_decoded(tmp_path):
    export = write_export(tmp_path / "m.onnx", PROTOTYPES[..., :9], end2end="True")
    assert "prototypes are [1, 2, 8, 9]" in init(export, tmp_path / "p")


def test_a_batch_splits_into_each_callers_masks(workloads, tmp_path):
    init(workloads / "yolo/segment.onnx", tmp_path / "p")
    with (tmp_path / "p/pipeline.toml").open("a") as file:
        file.write("\n[batching]\nmax_size = 4\nmax_wait_ms = 2\n")
    photos = [(workloads / name).read_bytes() for name in PHOTOS]
    first, second = split(load_pipeline(tmp_path / "p").run({"Image": photos}), [1, 2])
    names, results = stored(workloads, "segment")
    for (out, image), wanted in zip([(first, 0), (second, 0), (second, 1)], results, strict=True):
        compare(out, image, wanted, names)


SELFIE = """
[inputs]
Image = "image"

[steps.prepare]
op = "prepare_image"
Image = "Image"
size = [256, 256]
fit = "letterbox"
layout = "NHWC"

[steps.model]
model = "selfie_segmentation.tflite"
inputs = { input_1 = "prepare" }

[steps.classes]
op = "class_map"
X = "model"
Transform = "prepare.Transform"
input_size = [256, 256]
layout = "NHWC"

[outputs]
ClassMap = "classes"
SourceSize = "Image.SourceSize"
Scores = "model"
"""


def test_the_selfie_segmenter_gives_a_map_of_each_photos_size(workloads, tmp_path):
    pytest.importorskip("ai_edge_litert")
    folder = write_pipeline(tmp_path / "selfie", SELFIE)
    shutil.copy(workloads / "formats/mediapipe/selfie_segmentation.tflite", folder)
    out = load_pipeline(folder).run({"Image": [(workloads / name).read_bytes() for name in PHOTOS]})
    sizes = out["SourceSize"].data
    maps = [m.reshape(size) for m, size in zip(out["ClassMap"].sequences(), sizes, strict=True)]
    assert [each.shape for each in maps] == [(512, 512), (300, 451), (400, 600)]
    for got, scores in zip(maps, out["Scores"].data[..., 0], strict=True):
        wanted = to_source(scores, letterbox(got.shape, (256, 256)), (256, 256))
        assert (got == (wanted > 0.5))[abs(wanted - 0.5) > 1e-4].all()
    face, wall = maps[0][120, 225], maps[0][20, 350]
    assert (face, wall) == (1, 0)
