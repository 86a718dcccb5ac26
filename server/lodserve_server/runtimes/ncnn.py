"""Runs .param and .bin models with ncnn."""

import json
import os
import platform
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from lodserve_kernels._native import stop_if_cancelled
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import unknown_name
from lodserve_server.machine.affinity import confined_to
from lodserve_server.machine.kernel_files import read_text
from lodserve_server.runtimes import ncnn_loading
from lodserve_server.runtimes.arena import bytes_of_run
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.model import (
    Interruptible,
    Model,
    ModelOptions,
    ModelPort,
    Uninterrupted,
    unusable,
)
from lodserve_server.runtimes.ncnn_checks import damage, unmet_need
from lodserve_server.runtimes.ncnn_graph import Graph, Layer, Shape
from lodserve_server.runtimes.ports import check_feeds, check_names
from lodserve_server.runtimes.trial_load import try_load
from lodserve_server.settings import MIB

_LIBRARY_BYTES = 24 * MIB  # For its import here, and for the process that tries the load.
# Float16 weights double as they are read, and Winograd's form of a 3x3 kernel is 64/9 as large.
_COPIES_AT_LOAD, _WINOGRAD_COPIES = 5, 8
_SPINS = "10000"  # OpenMP's threads then wait actively between layers, but not between runs.
_MOST_CHECKED_SHAPES = 1024
# ncnn gives one status both for a failed allocation and for a result with no values.
_NO_BLOB = -100
_MAY_LEAVE_NOTHING = ("Crop", "Slice", "Interp", "Reorg", "Padding", "Reshape", "Deconvolution")
_DETECTION_COLUMNS = 6


class NcnnModel(Model):
    """An ncnn network. Its blobs have no batch axis, so each port gets one of size 1."""

    suffixes = (".param",)
    precisions = ("float32", "float16", "bfloat16")
    keys = ("shapes", "outputs")

    @classmethod
    def weight_files(cls, path: Path) -> list[Path]:
        weights = path.with_suffix(".bin")
        if path.is_file() and not weights.is_file():
            raise unusable(path, f"its weight file {weights.name!r} is missing")
        return [weights, *_metadata_files(path)]

    @classmethod
    def bytes_to_open(cls, path: Path, options: ModelOptions) -> int:
        graph = Graph(path)
        convolutions = (layer for layer in graph.layers if layer.kind == "Convolution")
        winograd = sum(4 * each.get(6) for each in convolutions if _is_winograd(each))
        size = cls.weight_files(path)[0].stat().st_size
        # A damaged file may claim more weights than there are.
        weights = _COPIES_AT_LOAD * size + _WINOGRAD_COPIES * min(max(winograd, 0), 4 * size)
        shapes = {name: _known_shape(graph, name, options) or (-1,) for name in graph.inputs}
        is_run = all(-1 not in shape for shape in shapes.values())
        return _LIBRARY_BYTES + weights + (graph.bytes_of_run(shapes) if is_run else 0)

    def __init__(self, path: Path, options: ModelOptions) -> None:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
        self._ncnn = import_extra("ncnn", "ncnn")
        self._threads, self._cpus = options.threads, sorted(os.sched_getaffinity(0))
        graph = Graph(path)
        check_names(options.shapes, graph.inputs)
        for name in options.outputs:
            if name not in graph.producers:
                raise InvalidArgumentError(unknown_name("blob", name, graph.producers))
        self._fetched = list(options.outputs or graph.outputs)
        self._layers = graph.layers_for(self._fetched)
        needed = {name: layer for layer in self._layers for name in layer.outputs}
        # These are in the layers' order, since ncnn frees a blob once a later layer has read it.
        self._wanted = [(layer, name) for name, layer in needed.items() if name in self._fetched]
        self._vocabularies = {
            name: layer.get(1)
            for name in graph.inputs
            for layer in graph.readers(name)
            if layer.kind == "Embed"
        }
        self.inputs = [self._port(graph, name, options) for name in graph.inputs if name in needed]
        for file in _metadata_files(path):
            entries = import_extra("yaml", "ncnn").safe_load(file.read_text())
            self.metadata = {str(key): str(value) for key, value in entries.items()}
        self._net = _load(self._ncnn, path, graph, options)
        # The network's own pools cannot be emptied.
        self._pool = self._ncnn.PoolAllocator()
        self._checked: set[tuple[Shape, ...]] = set()
        self.outputs = [
            ModelPort(name, "float32", shape)
            for name, shape in zip(self._fetched, self._output_shapes(graph), strict=True)
        ]

    def _port(self, graph: Graph, name: str, options: ModelOptions) -> ModelPort:
        if not (shape := _known_shape(graph, name, options)):
            raise InvalidArgumentError(
                f"the model does not give the shape of its input {name}: "
                f'add a key such as shapes = {{ "{name}" = [1, 3, 224, 224] }}'
            )
        return ModelPort(name, "int32" if name in self._vocabularies else "float32", (1, *shape))

    def _output_shapes(self, graph: Graph) -> list[Shape]:
        if any(-1 in port.shape for port in self.inputs):
            return [()] * len(self._fetched)
        feeds = {port.name: np.zeros(port.shape, port.dtype) for port in self.inputs}
        results = self.run(feeds, Uninterrupted())
        self.release_memory(feeds)
        return [
            (1, -1, _DETECTION_COLUMNS) if _detects(graph.producers[name]) else result.shape
            for name, result in zip(self._fetched, results, strict=True)
        ]

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        stop_if_cancelled()
        check_feeds(self.inputs, feeds)
        shapes = tuple(feeds[port.name].shape for port in self.inputs)
        self._ncnn.set_omp_num_threads(self._threads)
        # OpenMP starts a team for each calling thread, and the team inherits that thread's cores.
        cores = confined_to(self._cpus) if self._threads > 1 else nullcontext()
        with cores, self._net.create_extractor() as extractor:
            extractor.set_blob_allocator(self._pool)
            extractor.set_workspace_allocator(self._pool)
            for port in self.inputs:
                extractor.input(port.name, self._blob(port, feeds[port.name]))
            if shapes in self._checked:
                results = {name: self._result(extractor, by, name) for by, name in self._wanted}
            else:
                results = self._extract_with_checks(extractor)
                if len(self._checked) >= _MOST_CHECKED_SHAPES:
                    self._checked.clear()
                self._checked.add(shapes)
        stop_if_cancelled()
        return [results[name] for name in self._fetched]

    def _blob(self, port: ModelPort, feed: Array) -> Any:
        """Makes a copy, because ncnn pads each channel and may compute in place."""
        count = self._vocabularies.get(port.name)
        if count is not None and not 0 <= feed.min() <= feed.max() < count:
            raise InvalidArgumentError(f"{port.name} must hold ids from 0 to {count - 1}")
        *outer, width = feed.shape[1:]
        blob = self._ncnn.Mat(width, *outer[::-1])
        if blob.empty():
            raise MemoryError(f"ncnn has no memory for {port.name}")
        blob.numpy().view(port.dtype)[...] = feed[0]
        return blob

    def _extract_with_checks(self, extractor: Any) -> dict[str, Array]:
        """Runs one layer at a time, and only once its inputs are known to fit it."""
        shapes: dict[str, Shape] = {}
        results = {}
        for layer in self._layers:
            stop_if_cancelled()
            given = [shapes[name] for name in layer.inputs]
            if need := unmet_need(layer, given):
                got = " and ".join(str([1, *shape]) for shape in given)
                raise _refusal(layer, f"it needs {need}, but gets {got}")
            for name in layer.outputs:
                shapes[name] = _shape(self._compute(extractor, layer, name, is_raw=True))
                if name in self._fetched:
                    results[name] = self._result(extractor, layer, name)
        return results

    def _compute(self, extractor: Any, layer: Layer, name: str, *, is_raw: bool) -> Any:
        blob = self._ncnn.Mat()
        status = extractor.extract(name, blob, int(is_raw))
        if status == _NO_BLOB and not (is_raw and layer.kind.startswith(_MAY_LEAVE_NOTHING)):
            raise MemoryError(f"ncnn has no memory for {name}")
        if status or (blob.empty() and not _detects(layer)):
            raise _refusal(layer, "it is too small, or has the wrong shape")
        return blob

    def _result(self, extractor: Any, layer: Layer, name: str) -> Array:
        blob = self._compute(extractor, layer, name, is_raw=False)
        if blob.empty():
            return np.empty((1, 0, _DETECTION_COLUMNS), np.float32)
        return np.array(blob.numpy()[None], np.float32, order="C")

    def measure(self, feeds: Mapping[str, Array]) -> int:
        copies = sum(feed.nbytes for feed in feeds.values())
        return copies + bytes_of_run(lambda: self.run(feeds, Uninterrupted()), self._pool.clear)

    def release_memory(self, feeds: Mapping[str, Array]) -> None:
        self._pool.clear()


def _metadata_files(path: Path) -> list[Path]:
    """Ultralytics writes here what its ONNX files hold as metadata, such as the classes' names."""
    file = path.with_name("metadata.yaml")
    return [file] if path.name == "model.ncnn.param" and file.is_file() else []


def _shape(blob: Any) -> Shape:
    """A blob may pack several values of its first axis into one element."""
    if blob.empty():
        return ()
    axes = {1: [blob.w], 2: [blob.h, blob.w], 3: [blob.c, blob.h, blob.w]}
    first, *others = axes.get(blob.dims, [blob.c, blob.d, blob.h, blob.w])
    return (first * blob.elempack, *others)


def _detects(layer: Layer) -> bool:
    """Such a layer makes a row for each object, and an empty blob if there is none."""
    return layer.kind.endswith("DetectionOutput")


def _is_winograd(layer: Layer) -> bool:
    return (layer.get(1), layer.get(3, 1)) == (3, 1)


def _refusal(layer: Layer, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the model's {layer.kind} layer {layer.name} refuses this input: {reason}"
    )


def _known_shape(graph: Graph, name: str, options: ModelOptions) -> Shape | None:
    if name not in options.shapes:
        return graph.input_shape(name)
    shape = options.shapes[name]
    if not 2 <= len(shape) <= 5 or shape[0] not in (1, -1):
        raise InvalidArgumentError(
            f"shapes: {name} = {list(shape)}, but ncnn takes a batch of 1 and then 1 to 4 axes"
        )
    return shape[1:]


def _settings(ncnn: Any, options: ModelOptions) -> dict[str, int]:
    is_half, is_brain = options.precision == "float16", options.precision == "bfloat16"
    features = read_text(Path("/proc/cpuinfo")).split() if is_brain else []
    has_brain = platform.machine() == "aarch64" or "avx512_bf16" in features
    if (is_half and not ncnn.cpu_support_arm_asimdhp()) or (is_brain and not has_brain):
        raise InvalidArgumentError(
            f'precision = "{options.precision}", but ncnn cannot compute in it on this CPU'
        )
    return {
        "num_threads": options.threads,
        "use_vulkan_compute": False,
        "use_fp16_packed": is_half,
        "use_fp16_storage": is_half,
        "use_fp16_arithmetic": is_half,
        "use_bf16_storage": is_brain,
    }


def _load(ncnn: Any, path: Path, graph: Graph, options: ModelOptions) -> Any:
    weights, settings = path.with_suffix(".bin"), _settings(ncnn, options)
    for layer in graph.layers:
        if problem := damage(layer):
            raise unusable(path, f"its {layer.kind} layer {layer.name} {problem}")
        if ncnn.layer_to_index(layer.kind) < 0:
            raise unusable(path, f"ncnn has no layer of the type {layer.kind}")
    script = f"import runpy; runpy.run_path({ncnn_loading.__file__!r}, run_name='__main__')"
    try_load(path, "ncnn", script, json.dumps([graph.text, str(weights), settings]).encode())
    try:
        return ncnn_loading.load(ncnn, graph.text, weights, settings)
    except ValueError as error:
        raise unusable(path, str(error)) from None
