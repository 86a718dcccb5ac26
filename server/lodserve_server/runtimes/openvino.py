"""Runs ONNX, IR, Paddle and TensorFlow Lite models with OpenVINO."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lodserve_kernels._native import stop_if_cancelled
from lodserve_proto.dtypes import INTEGERS, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.instances import Instances
from lodserve_server.runtimes.model import Interruptible, Model, ModelOptions, ModelPort, unusable
from lodserve_server.runtimes.openvino_files import stored_bytes, weight_files, widened_bytes
from lodserve_server.runtimes.openvino_graph import (
    cut,
    fix_shapes,
    metadata_of,
    port_names,
    read_graph,
)
from lodserve_server.runtimes.openvino_library import (
    import_openvino,
    is_started,
    library,
    reason_of,
)
from lodserve_server.settings import MIB

__all__ = ["OpenVinoModel", "import_openvino", "read_graph"]

_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_DTYPES = {name[0] + name.partition("int")[2]: name for name in INTEGERS}
# Strings are left out, because freeing a request that has held some can abort the process.
_DTYPES |= {"f16": "float16", "f32": "float32", "f64": "float64", "boolean": "bool"}
# OpenVINO computes with these as int32, and silently changes a value that does not fit.
_NARROWED = ("int64", "uint32", "uint64")
_INT32 = np.iinfo(np.int32)

_LIBRARY_BYTES, _INSTANCE_BYTES = 32 * MIB, 16 * MIB
# The files are read and parsed once. Each instance may widen the weights, and then packs them.
_COPIES_OF_FILES, _COPIES_PER_INSTANCE = 2, 2


class _Instance:
    def __init__(self, compiled: Any) -> None:
        self.compiled, self.request = compiled, compiled.create_infer_request()

    def release_memory(self) -> None:
        # A request keeps the inputs and the outputs of its last run.
        self.request = self.compiled.create_infer_request()
        self.compiled.release_memory()


class OpenVinoModel(Model):
    """The model is compiled once for each concurrent run.

    A compiled model runs one call at a time, unless it has several streams. Those share the
    weights, but run calls on threads of their own instead of the pinned workers.
    """

    suffixes = (".onnx", ".xml", ".pdmodel", ".tflite")
    precisions = tuple(_PRECISIONS)
    keys = ("shapes", "outputs")

    @classmethod
    def weight_files(cls, path: Path) -> list[Path]:
        return weight_files(path)

    @classmethod
    def bytes_to_open(cls, path: Path, options: ModelOptions) -> int:
        each = _INSTANCE_BYTES + _COPIES_PER_INSTANCE * widened_bytes(path)
        shared = _COPIES_OF_FILES * stored_bytes(path) + (0 if is_started() else _LIBRARY_BYTES)
        return shared + options.concurrency * each

    def __init__(self, path: Path, options: ModelOptions) -> None:
        graph = read_graph(path)
        self.metadata = metadata_of(graph)
        if options.outputs:
            graph = cut(graph, options.outputs)
        if options.shapes:
            fix_shapes(graph, options.shapes)
        self.inputs = list(map(_port, port_names(graph.inputs, "input"), graph.inputs))
        names = options.outputs or port_names(graph.outputs, "output")
        self.outputs = list(map(_port, names, graph.outputs))
        try:
            made = [_Instance(_compile(graph, options)) for _ in range(options.concurrency)]
        except RuntimeError as error:
            raise unusable(path, reason_of(error)) from None
        self._instances, self._never_run = Instances(made), True
        self._has_state = bool(graph.get_variables())
        if self._has_state:
            self.notes = ["the model has a state, which is reset before each run"]
        if options.threads > 1 and library().cpus != os.sched_getaffinity(0):
            self.warnings = ["OpenVINO keeps the cores of an earlier core plan until a restart"]

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        arrays = [_checked(port, feeds[port.name]) for port in self.inputs]
        with self._instances.borrow() as instance:
            results = self._infer(instance, arrays)
            if self._never_run:
                self._never_run = False
                self._instances.for_each_idle(lambda other: self._warm(other, arrays))
        stop_if_cancelled()
        return results

    def measure(self, feeds: Mapping[str, Array]) -> int:
        self.release_memory(feeds)
        try:
            return super().measure(feeds)
        finally:
            self.release_memory(feeds)

    def release_memory(self, feeds: Mapping[str, Array]) -> None:
        self._instances.for_each_idle(_Instance.release_memory)

    def _warm(self, instance: _Instance, arrays: list[Array]) -> None:
        """Weights may be packed only in an instance's first run, which no call has reserved for."""
        self._infer(instance, arrays)
        instance.release_memory()

    def _infer(self, instance: _Instance, arrays: list[Array]) -> list[Array]:
        stop_if_cancelled()
        try:
            if self._has_state:
                instance.request.reset_state()
            results = instance.request.infer(arrays)
        except RuntimeError as error:
            instance.release_memory()
            reason = reason_of(error)
            raise InvalidArgumentError(f"the model refuses this input: {reason}") from None
        return [results[index] for index in range(len(self.outputs))]


def _compile(graph: Any, options: ModelOptions) -> Any:
    precision = _PRECISIONS[options.precision]
    settings = {
        "INFERENCE_NUM_THREADS": options.threads,
        # One stream of one thread swallows a run's errors, and may crash in the next run.
        # With no stream, a run also takes only its caller's thread.
        "NUM_STREAMS": 1 if options.threads > 1 else 0,
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,  # The core plan has already chosen the CPUs.
        "INFERENCE_PRECISION_HINT": precision,
        # By default, OpenVINO quantises some activations and attention's cache to 8 bits.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": precision,
        # By default, the kernels that it keeps for each shape of input add up to hundreds of MB.
        "CPU_RUNTIME_CACHE_CAPACITY": "256",
    }
    compiled = library().core.compile_model(graph, "CPU", settings)
    if compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != precision:
        raise InvalidArgumentError(
            f'precision = "{options.precision}", but OpenVINO cannot compute in it on this CPU'
        )
    if options.threads > 1 and compiled.get_property("INFERENCE_NUM_THREADS") == 1:
        return _compile(graph, replace(options, threads=1))
    return compiled


def _port(name: str, port: Any) -> ModelPort:
    if (kind := port.element_type.get_type_name()) not in _DTYPES:
        raise InvalidArgumentError(f"{name} holds {kind}, which is not supported on OpenVINO")
    shape = port.partial_shape
    sizes = list(shape) if shape.rank.is_static else []
    return ModelPort(
        name, _DTYPES[kind], tuple(size.get_length() if size.is_static else -1 for size in sizes)
    )


def _checked(port: ModelPort, array: Array) -> Array:
    if port.dtype in _NARROWED and array.size:
        for value in (int(array.min()), int(array.max())):
            if not _INT32.min <= value <= _INT32.max:
                raise InvalidArgumentError(
                    f"{port.name} holds {value}, but OpenVINO computes with integers of 32 bits"
                )
    return array
