"""What differs on Arm. `make test-arm` runs this as a Cortex-A53, and in part as a Cortex-A76."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lodserve import Client, InvalidArgumentError
from support.runtimes import FASTESTDET, run
from support.server import Server

pytestmark = pytest.mark.skipif(platform.machine() != "aarch64", reason="this CPU is not Arm")


def pixels(workloads, size):
    return np.asarray(Image.open(workloads / "astronaut.jpg").resize(size), np.float32)[None]


def fastestdet(workloads, runtime, precision="float32"):
    sample = FASTESTDET[runtime]
    model = sample.open(workloads / sample.files[0], precision=precision)
    batch = np.ascontiguousarray(pixels(workloads, (352, 352)).transpose(0, 3, 1, 2)) / 255
    return run(model, batch)[0]


@pytest.mark.parametrize("runtime", ["openvino", "ncnn"])
def test_the_precision_is_the_one_asked_for_or_is_refused(workloads, runtime):
    if "asimdhp" in Path("/proc/cpuinfo").read_text():
        wanted = fastestdet(workloads, "onnxruntime")
        single, half = (
            abs(fastestdet(workloads, runtime, precision) - wanted).mean()
            for precision in ("float32", "float16")
        )
        # The ncnn file stores its weights as float16, so even its float32 is not exact.
        assert 2 * single < min(half, 2e-3)
    else:
        with pytest.raises(InvalidArgumentError, match="float16"):
            fastestdet(workloads, runtime, "float16")


def test_litert_serves_a_face_detector(workloads, tmp_path):
    folder = tmp_path / "faces"
    folder.mkdir()
    model = workloads / "formats/mediapipe/face_detection_short_range.tflite"
    shutil.copyfile(model, folder / "model.tflite")
    (folder / "pipeline.toml").write_text("""
        format = 2
        inputs.X = { type = "float32", shape = [1, 128, 128, 3] }
        steps.model = { model = "model.tflite", input = "X" }
        outputs.Logits = "model.classificators"
    """)
    face = pixels(workloads, (128, 128)) / 127.5 - 1
    with Server("--pipelines", tmp_path) as server, Client(server.address) as client:
        logits = [
            client.run("faces", {"X": x}, timeout=100)["Logits"].data for x in (face, 0 * face)
        ]
    assert logits[0].max() > 2 > 0 > logits[1].max()
