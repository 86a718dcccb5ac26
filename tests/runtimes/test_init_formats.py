"""`lodserve init` makes a pipeline that serves from a model of any format."""

import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from lodserve import Client
from lodserve_server import load_pipeline
from lodserve_server.cli import main
from support.server import Server, wait_until

from .tflite_files import tensor, write_model

PROGRAMS = Path(__file__).with_name("paddle_programs")
# Each model has its input's shape.
MODELS = {
    "fastestdet/FastestDet.param": (3, 352, 352),
    "fastestdet/FastestDet_ir.xml": (3, 352, 352),
    "mediapipe/face_detection_short_range.tflite": (128, 128, 3),
    "mediapipe/selfie_segmentation.tflite": (256, 256, 3),
    "ultraface/slim-320.tflite": (240, 320, 3),
    "ppocr_cls/inference.pdmodel": (3, 48, 192),
}
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), np.uint8)
DETECTION_CONFIG = """
Preprocess:
- {type: Resize, interp: 2, keep_ratio: false, target_size: [32, 48]}
- {type: NormalizeImage, is_scale: true, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
- {type: Permute}
label_list: [ant, bee, cat]
"""


def init(*words, fails=False):
    result = CliRunner().invoke(main, ["init", *map(str, words)], catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    return result.output


def written(folder):
    return tomllib.loads((folder / "pipeline.toml").read_text())


def export(folder, source, name, weights, **texts):
    """Copies a model and its weights to a new folder, under another name."""
    folder.mkdir()
    for suffix in (source.suffix, weights):
        shutil.copyfile(source.with_suffix(suffix), folder / f"{name}{suffix}")
    for stem, text in texts.items():
        (folder / f"{stem}.yml").write_text(text)
    return folder


@pytest.fixture(scope="module")
def formats(workloads):
    return workloads / "formats"


@pytest.fixture(scope="module")
def pipelines(formats, tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    for model in MODELS:
        init(formats / model, root / Path(model).stem)
        init(formats / model, root / f"{Path(model).stem}_raw", "--raw")
    return root


@pytest.fixture(scope="module")
def client(pipelines):
    with Server("--pipelines", pipelines) as server, Client(server.address) as made:
        yield made


@pytest.mark.parametrize("model", MODELS)
def test_images_and_tensors_get_the_same_answers(client, pipelines, model):
    name, shape = Path(model).stem, MODELS[model]
    assert "ONNX" not in (pipelines / name / "pipeline.toml").read_text()
    size = written(pipelines / name)["steps"]["prepare"]["size"]
    pixels = np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)
    scaled = (pixels if shape[2] == 3 else pixels.transpose(0, 3, 1, 2)) / np.float32(255)
    (port,) = written(pipelines / f"{name}_raw")["inputs"]
    got, want = client.run(name, {"Image": pixels}), client.run(f"{name}_raw", {port: scaled})
    assert list(got) == list(want)
    for output, value in got.items():
        assert len(value.data) == 2
        assert value.data.std() > 0
        np.testing.assert_allclose(value.data, want[output].data, atol=1e-2)
    assert client.run(f"{name}_raw", {port: np.zeros((1, *shape), np.float32)})


@pytest.mark.parametrize(
    ("name", "counts"), [("matrix_old", "RoisNum"), ("multi_old", "NmsRoisNum")]
)
def test_our_nms_gives_paddles_results_and_obeys_a_request(formats, tmp_path, name, counts):
    (labels := tmp_path / "labels.txt").write_text("ant\nbee\ncat\n")
    init(formats / f"paddle_nms/{name}.pdmodel", tmp_path / name, "--raw", "--labels", labels)
    rows, numbers = np.load(formats / f"paddle_nms/{name}.expected.npz").values()
    inputs = {"image": np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype(np.float32)}
    with Server("--pipelines", tmp_path) as server, Client(server.address) as client:
        out = client.run(name, inputs)
        fewer = client.run(name, inputs, {"score_threshold": 0.93})["Out"].data
    assert list(out) == ["Out", counts, "Labels"]
    np.testing.assert_allclose(out["Out"].data, rows, atol=1e-4, rtol=0)
    assert out["Out"].lod[0].tolist() == [0, *np.cumsum(numbers)]
    assert out[counts].data.tolist() == numbers.tolist()
    assert out["Labels"].data.tolist() == [["ant", "bee", "cat"][int(n)] for n in rows[:, 0]]
    assert 0 < len(fewer) < len(rows)


@pytest.mark.parametrize("name", ["gaussian", "eta"])
def test_a_paddledetection_export_takes_photos(tmp_path, name):
    source = PROGRAMS / f"{name}.pdmodel"
    folder = export(tmp_path / "out", source, "model", ".pdiparams", infer_cfg=DETECTION_CONFIG)
    assert "guess" not in init(folder, tmp_path / "p")
    rows, counts, index, other = np.load(PROGRAMS / f"{name}.npz").values()
    # Resizing these to half their height and a third of their width gives PIXELS again.
    out = load_pipeline(tmp_path / "p").run({"Image": PIXELS.repeat(2, 1).repeat(3, 2)})
    got_rows, got_counts, got_index, labels, got_other = (each.data for each in out.values())
    np.testing.assert_allclose(got_rows / [1, 1, 3, 2, 3, 2], rows, atol=1e-4, rtol=0)
    np.testing.assert_array_equal(got_counts, counts)
    np.testing.assert_array_equal(got_index, index)
    np.testing.assert_allclose(got_other, other, atol=1e-5)
    assert labels.tolist() == [["ant", "bee", "cat"][int(n)] for n in rows[:, 0]]


def test_attributes_are_written_as_their_author_wrote_them(tmp_path):
    init(PROGRAMS / "gaussian.pdmodel", tmp_path, "--raw")
    assert set(written(tmp_path)["inputs"]) == {"image", "im_shape", "scale_factor"}
    assert written(tmp_path)["attrs"] == {
        "score_threshold": 0.01,
        "post_threshold": 0.35,
        "nms_top_k": 30,
        "keep_top_k": -1,
        "background_label": 1,
        "normalized": False,
        "use_gaussian": True,
        "gaussian_sigma": 1.3,
    }


def test_an_nms_whose_results_the_model_uses_stays_inside(tmp_path):
    source = PROGRAMS / "after.pdmodel"
    folder = export(tmp_path / "out", source, "model", ".pdiparams", infer_cfg=DETECTION_CONFIG)
    assert "the NMS stays inside" in init(folder, tmp_path / "p")
    _, rows, _ = load_pipeline(tmp_path / "p").run({"Image": PIXELS}).values()
    np.testing.assert_allclose(rows.data, np.load(PROGRAMS / "after.npz")["arr_0"], atol=1e-4)


def test_a_classifiers_config_gives_its_preparation(formats, tmp_path):
    config = """
    PreProcess:
      transform_ops:
      - ResizeImage: {size: [192, 48]}
      - NormalizeImage: {scale: 1./127.5, mean: [1, 1, 1], std: [1, 1, 1]}
      - ToCHWImage: null
    """
    source = formats / "ppocr_cls/inference.pdmodel"
    init(export(tmp_path / "out", source, "m", ".pdiparams", inference=config), tmp_path / "p")
    step = written(tmp_path / "p")["steps"]["prepare"]
    assert (step["size"], step["scale"], step["mean"]) == ([48, 192], 1 / 127.5, [1, 1, 1])
    said = init(
        export(tmp_path / "odd", source, "m", ".pdiparams", inference="[1]"), tmp_path / "q"
    )
    assert "inference.yml is not used" in said
    assert "is a guess" in said


@pytest.mark.parametrize("given", ["", "model.ncnn.param", "model.ncnn.bin"])
def test_a_folder_or_the_weights_stand_for_the_model(formats, tmp_path, given):
    folder = export(tmp_path / "out", formats / "fastestdet/FastestDet.param", "model.ncnn", ".bin")
    assert "Set `size` under [steps.prepare]" in init(folder / given, tmp_path / "p")
    names = {file.name for file in (tmp_path / "p").iterdir()}
    assert names == {"model.ncnn.param", "model.ncnn.bin", "pipeline.toml"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("fastestdet", "FastestDet.param, FastestDet_ir.xml; give one"),
        ("paddle_nms/matrix_pir.json", "--model_filename matrix_pir.json"),
        ("paddle_nms/matrix_pir.pdiparams", "Paddle 3's format"),
        ("paddle_nms/seq_old.pdmodel", 'op = "sequence_softmax"'),
    ],
)
def test_what_cannot_run_leaves_no_folder(formats, tmp_path, given, message):
    assert message in init(formats / given, tmp_path / "p", fails=True)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named_first(formats, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ncnn", None)
    assert "[ncnn]" in init(formats / "fastestdet/FastestDet.param", tmp_path / "p", fails=True)
    assert not list(tmp_path.iterdir())


def test_a_chosen_runtime_is_written(formats, tmp_path):
    init(formats / "ultraface/slim-320.tflite", tmp_path, "--runtime", "openvino")
    assert written(tmp_path)["steps"]["model"]["runtime"] == "openvino"


def test_pixels_cover_a_quantised_inputs_range(tmp_path):
    shape = [1, 8, 8, 3]
    ports = [tensor("x", "int8", shape, (1 / 64, -28)), tensor("y", "float32", shape)]
    write_model(tmp_path / "m.tflite", "DEQUANTIZE", ports)
    init(tmp_path / "m.tflite", tmp_path / "p")
    pixels = np.tile(np.uint8([0, 101, 255]), (8, 8, 1))
    out = load_pipeline(tmp_path / "p").run({"Image": pixels})["y"].data
    assert out[0, 0, 0].tolist() == [-100 / 64, 1 / 64, 155 / 64]


@pytest.mark.parametrize("place", ["../../weights", ".hidden"])
def test_new_weights_are_reloaded_wherever_they_lie(tmp_path, place):
    folder = tmp_path / "pipelines/p"
    init(PROGRAMS / "eta.pdmodel", folder)
    (folder / place).mkdir()
    for file in folder.glob("eta.*"):
        file.rename(folder / place / file.name)
    text = folder / "pipeline.toml"
    text.write_text(text.read_text().replace('"eta.pdmodel"', f'"{place}/eta.pdmodel"'))
    flags = "--pipelines", folder.parent, "--reload-interval", 0.05
    with Server(*flags) as server, Client(server.address) as client:
        before = client.run("p", {"Image": PIXELS})
        weights = folder / place / "eta.pdiparams"
        weights.write_bytes(weights.read_bytes()[:-400] + bytes(400))
        wait_until(lambda: client.run("p", {"Image": PIXELS}).version != before.version)
        after = client.run("p", {"Image": PIXELS})
    assert not np.array_equal(after["Out"].data, before["Out"].data)


def test_a_paddle_detector_can_be_tracked(formats, tmp_path):
    init(formats / "paddle_nms/matrix_old.pdmodel", tmp_path / "p", "--raw", "--track")
    image = np.random.default_rng(0).normal(size=(1, 3, 64, 64)).astype(np.float32)
    out = load_pipeline(tmp_path / "p").run({"image": image})
    assert len(out["TrackIds"].data) == len(out["Out"].data) > 0
