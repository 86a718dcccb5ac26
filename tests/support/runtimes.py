"""Small real models in each runtime's formats, and a process's threads."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lodserve_server.runtimes.model import ModelOptions, Uninterrupted
from lodserve_server.runtimes.opening import open_model
from support.detect import FOLDER


class Sample(NamedTuple):
    """The files are in the workloads, and the first is the model's own."""

    runtime: str
    files: tuple[str, ...]
    shape: tuple[int, ...]  # Of its one input.
    needs_shape: bool = False

    def copy_to(self, folder, workloads):
        """Returns the path of the model's own file."""
        folder.mkdir(parents=True, exist_ok=True)
        copies = [shutil.copyfile(workloads / f, folder / Path(f).name) for f in self.files]
        return copies[0]

    def open(self, path, **options):
        shapes = {"input.1": self.shape} if self.needs_shape else {}
        return open_model(path, ModelOptions(shapes=shapes, **options), self.runtime)

    def keys(self):
        """The lines of a model step."""
        shapes = f'shapes = {{ "input.1" = {list(self.shape)} }}\n' * self.needs_shape
        return f'model = "{Path(self.files[0]).name}"\nruntime = "{self.runtime}"\n{shapes}'

    def input(self, seed=0):
        return np.random.default_rng(seed).random(self.shape, np.float32)


def _pair(stem, *suffixes):
    return tuple(f"formats/{stem}{suffix}" for suffix in suffixes)


_DETECT, _FACES = (1, 3, 352, 352), (1, 240, 320, 3)
FASTESTDET = {
    "onnxruntime": Sample("onnxruntime", ("FastestDet.onnx",), _DETECT),
    "openvino": Sample("openvino", ("FastestDet.onnx",), _DETECT),
    "openvino-ir": Sample("openvino", _pair("fastestdet/FastestDet_ir", ".xml", ".bin"), _DETECT),
    "ncnn": Sample("ncnn", _pair("fastestdet/FastestDet", ".param", ".bin"), _DETECT, True),
}
SAMPLES = {
    **FASTESTDET,
    "openvino-paddle": Sample(
        "openvino", _pair("ppocr_cls/inference", ".pdmodel", ".pdiparams"), (1, 3, 48, 192)
    ),
    "openvino-tflite": Sample("openvino", _pair("ultraface/slim-320", ".tflite"), _FACES),
    "litert": Sample("litert", _pair("ultraface/slim-320", ".tflite"), _FACES),
}
RUNTIMES = ("onnxruntime", "openvino", "ncnn", "litert")


def run(model, *arrays):
    """Feeds the model's inputs in their order."""
    feeds = {port.name: array for port, array in zip(model.inputs, arrays, strict=True)}
    return model.run(feeds, Uninterrupted())


def install_detect_as(folder, workloads, sample, source=FOLDER):
    """Writes the ready-made `detect` pipeline, with the sample as its model."""
    shutil.copytree(source, folder)
    sample.copy_to(folder, workloads)
    text = (folder / "pipeline.toml").read_text()
    (folder / "pipeline.toml").write_text(text.replace('model = "model.onnx"\n', sample.keys()))


class Thread(NamedTuple):
    name: str
    cpus: set[int]
    ticks: int


def threads_of(pid):
    threads = {}
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            name, _, fields = (task / "stat").read_text().partition("(")[2].rpartition(")")
            ticks = sum(map(int, fields.split()[11:13]))
            threads[int(task.name)] = Thread(name, os.sched_getaffinity(int(task.name)), ticks)
        except (FileNotFoundError, ProcessLookupError):
            continue  # The thread has ended.
    return threads
