"""Frames in a camera's pixel format, on every way into a pipeline."""

import subprocess

import grpc
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from lodserve import Client, InvalidArgumentError
from lodserve_proto import oip
from lodserve_proto.oip import oip_pb2
from lodserve_proto.tensor import Tensor
from lodserve_server import load_pipeline
from lodserve_server.cli import main
from lodserve_server.cli.detections import format_defaults
from lodserve_server.pipelines import batches, loading
from lodserve_server.pipelines.step import Run
from lodserve_server.transports.describe import describe
from support.detect import install_detect
from support.images import RGB, encoded
from support.pipelines import RESOURCES, load, write_pipeline
from support.pixels import FORMATS, frame_of, rgb_of
from support.server import LODSERVE, Server

PLAIN = """
inputs.Image = "image"
steps.prepare = { op = "prepare_image", Image = "Image", size = [6, 8], scale = 1, layout = "NHWC" }
outputs = { Out = "prepare", Size = "Image.SourceSize" }
"""
WITH_PYTHON = PLAIN.replace("outputs = {", 'outputs = { Seen = "see",') + (
    'steps.see = { python = "steps.py:see", inputs.images = "Image" }'
)
SEE = "def see(images): return images[0].data"
FINDS_NOTHING = """
inputs.Image = { type = "image", pixel_format = "nv21" }
steps.find = { python = "steps.py:find", inputs.images = "Image" }
outputs.Out = "find"
"""
FIND = """
import lodserve, numpy
def find(images):
    return lodserve.Tensor(numpy.zeros((0, 6), "float32"), [[0] * (len(images) + 1)])
"""
NV12, AS_NV12 = frame_of("nv12", 6, 8), {"pixel_format": "nv12"}


def assert_shows(out, *pictures):
    np.testing.assert_allclose(out, pictures, rtol=0, atol=0.5001)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    write_pipeline(root / "plain", PLAIN + "batching = { max_size = 4, max_wait_ms = 1 }")
    write_pipeline(root / "python", WITH_PYTHON, steps_py=SEE)
    write_pipeline(root / "none", FINDS_NOTHING, steps_py=FIND)
    return root


@pytest.fixture(scope="module")
def server(folder):
    with Server("--pipelines", folder, "--shared-memory") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.mark.parametrize("name", FORMATS)
def test_operators_and_python_steps_see_the_same_picture(client, name):
    frame = frame_of(name, 6, 8)
    inputs = {"Image": [np.stack([frame, ~frame]), frame]}
    attrs = {"pixel_format": name, "color_space": "bt709"}
    fused, whole = (client.run(target, inputs, attrs) for target in ("plain", "python"))
    assert_shows(fused["Out"].data, *(rgb_of(f, name, "bt709") for f in (frame, ~frame, frame)))
    assert fused["Size"].data.tolist() == whole["Size"].data.tolist() == [[6, 8]] * 3
    np.testing.assert_array_equal(whole["Out"].data, fused["Out"].data)
    np.testing.assert_array_equal(whole["Seen"].data, fused["Out"].data[0])


def test_every_way_in(folder, server, client, tmp_path):
    results = list(client.stream("plain", [{"Image": NV12}] * 3, AS_NV12))
    results.append(load_pipeline(folder / "plain").run({"Image": NV12}, AS_NV12))
    with client.shared_array(NV12.shape, "uint8") as shared:
        shared[:] = NV12
        results.append(client.run("plain", {"Image": shared}, AS_NV12))
    outs = [result["Out"].data for result in results]

    request = oip_pb2.ModelInferRequest(
        model_name="plain",
        inputs=[{"name": "Image", "datatype": "UINT8", "shape": [1, *NV12.shape]}],
        parameters={"pixel_format": {"string_param": "nv12"}},
        raw_input_contents=[NV12.tobytes()],
    )
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary(f"/{oip.SERVICE}/ModelInfer")(request.SerializeToString())
    raw = oip_pb2.ModelInferResponse.FromString(reply).raw_output_contents[0]
    outs.append(np.frombuffer(raw, np.float32).reshape(1, 6, 8, 3))

    np.save(tmp_path / "frame.npy", NV12)
    words = ["call", "plain", "Image=frame.npy", "--attr", "pixel_format=nv12", "-o", "out.npz"]
    subprocess.run([*LODSERVE, *words, "--address", server.address], cwd=tmp_path, check=True)
    with np.load(tmp_path / "out.npz") as saved:
        outs.append(saved["Out"])
    assert_shows(np.concatenate(outs), *[rgb_of(NV12, "nv12")] * 7)


@pytest.mark.parametrize("name", ["bgr", "gray", "nv12"])
def test_files_are_not_affected(client, name):
    file, frame = np.frombuffer(encoded(RGB, "JPEG"), np.uint8), frame_of(name, 6, 8)
    want = client.run("plain", {"Image": file})["Out"].data[0]
    attrs = {"pixel_format": name}
    assert_shows(client.run("plain", {"Image": file[None]}, attrs)["Out"].data, want)
    mixed = client.run("plain", {"Image": [file, frame]}, attrs)["Out"].data
    assert_shows(mixed, want, rgb_of(frame, name))


def test_the_command_line_draws_on_the_picture(server, tmp_path):
    np.save(tmp_path / "frames.npy", [NV12, ~NV12])
    words = ["call", "none", "Image=frames.npy", "--draw", "out.png", "--address", server.address]
    subprocess.run([*LODSERVE, *words], cwd=tmp_path, check=True)
    with Image.open(tmp_path / "out-1.png") as drawn:
        assert_shows([np.asarray(drawn)], rgb_of(~NV12, "nv21"))


def test_a_planar_frame_that_starts_like_a_file_is_a_frame(client):
    frame = NV12.copy()
    frame[:, :3] = [0xFF, 0xD8, 0xFF]
    assert_shows(client.run("plain", {"Image": frame}, AS_NV12)["Out"].data, rgb_of(frame, "nv12"))


def test_a_wrong_shape_or_name_is_refused(client):
    for frames, attrs, message in [
        ([NV12, NV12[:, :7]], AS_NV12, r"Image\[1\] has shape \[9, 7\].*'nv12'.*even"),
        (RGB, AS_NV12, "'nv12'"),
        (NV12[:0], AS_NV12, "at least one pixel"),
        (frame_of("yuyv", 2, 2), {}, "for YUV, set pixel_format"),
        (NV12, {"pixel_format": "NV12"}, "must be one of 'rgb'"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            client.run("plain", {"Image": frames}, attrs)


def test_only_a_conversion_reserves_a_whole_picture(folder):
    arguments = {"Image": [Tensor(frame_of("nv12", 200, 300))], **AS_NV12}
    peaks = []
    for name in ("plain", "python"):
        loading.load_pipeline(folder / name, RESOURCES).run(run := Run(arguments))
        peaks.append(run.memory.peak)
    assert peaks[0] < 3 * 200 * 300 <= peaks[1]


def test_the_input_sets_a_default_and_its_frames_are_counted(tmp_path):
    table = '{ type = "image", pixel_format = "i420", color_space = "bt601_full" }'
    run = load(write_pipeline(tmp_path, PLAIN.replace('"image"', table)))
    assert_shows(run({"Image": NV12})["Out"].data, rgb_of(NV12, "i420", "bt601_full"))
    assert_shows(run({"Image": NV12}, AS_NV12)["Out"].data, rgb_of(NV12, "nv12", "bt601_full"))
    pipeline = loading.load_pipeline(tmp_path, RESOURCES)
    arguments = pipeline.signature.check({"Image": [Tensor([NV12] * 3), Tensor(NV12)]}, {})
    assert batches.count_items(pipeline, arguments) == 4


def test_two_inputs_keep_their_own_defaults(tmp_path):
    text = PLAIN.replace('"Image.SourceSize"', '"Other.SourceSize"')
    run = load(
        write_pipeline(tmp_path, text + 'inputs.Other = {type="image", pixel_format="nv12"}')
    )
    out = run({"Image": NV12[:6], "Other": NV12})
    assert_shows(out["Out"].data, rgb_of(NV12[:6], "gray"))
    assert out["Size"].data.tolist() == [[6, 8]]


def test_a_pipelines_own_attribute_keeps_its_meaning(tmp_path):
    run = load(write_pipeline(tmp_path, PLAIN + 'attrs.pixel_format = "mine"'))
    frame = frame_of("rgb", 6, 8)
    assert_shows(run({"Image": frame}, {"pixel_format": "bgr"})["Out"].data, frame)


@pytest.mark.parametrize("text", [PLAIN, WITH_PYTHON], ids=["sampled", "converted"])
def test_a_step_passes_on_the_pipelines_own_format(tmp_path, text):
    text = text.replace("scale = 1", 'scale = 1, pixel_format = "$pixel_format"')
    text += '\nattrs.pixel_format = { default = "nv12", choices = ["nv12", "bgr"] }'
    run = load(folder := write_pipeline(tmp_path, text, steps_py=SEE))
    assert_shows(run({"Image": NV12})["Out"].data, rgb_of(NV12, "nv12"))
    frame = frame_of("bgr", 6, 8)
    out = run({"Image": [Tensor(frame), Tensor([encoded(frame, "PNG")])]}, {"pixel_format": "bgr"})
    assert_shows(out["Out"].data, frame[..., ::-1], frame)
    target = describe("pipeline", loading.load_pipeline(folder, RESOURCES).signature)
    assert format_defaults(target)["pixel_format"] == "nv12"


def test_check_makes_its_example_in_the_given_format(folder):
    words = ["check", str(folder / "plain"), "--attr", "pixel_format=nv12"]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 0, result.output


def test_a_format_in_the_wrong_place_is_refused(tmp_path):
    for old, new, message in [
        ("scale = 1", 'pixel_format = "bgr"', "step prepare: pixel_format belongs to the image"),
        ('"image"', '{ type = "image", pixel_format = "yuv" }', "input Image: pixel_format ="),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            load(write_pipeline(tmp_path, PLAIN.replace(old, new)))


def test_an_opencv_frame_of_a_cat_gives_a_cat(tmp_path, workloads):
    detect = load(install_detect(tmp_path, workloads))
    with Image.open(workloads / "chelsea.jpg") as photo:
        frame = np.asarray(photo)[..., ::-1]
    assert detect({"Image": frame}, {"pixel_format": "bgr"})["Labels"].data.tolist() == ["cat"]
    assert detect({"Image": frame})["Labels"].data.tolist() != ["cat"]
