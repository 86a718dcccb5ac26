"""Runs ONNX, IR, Paddle and TensorFlow Lite models with OpenVINO."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lodserve_kernels._native import stop_if_cancelled
from lodserve_proto.dtypes import NUMERIC, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.runtimes.instances import Instances
from lodserve_server.runtimes.model import Interruptible, Model, ModelOptions, ModelPort
from lodserve_server.runtimes.openvino_graph import (
    core,
    cut,
    fix_shapes,
    import_openvino,
    is_out_of_memory,
    load_error,
    port_names,
    read_graph,
    reason_of,
    weight_files,
)

__all__ = ["OpenVinoModel", "import_openvino", "read_graph"]

_PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class OpenVinoModel(Model):
    """A compiled model runs one call at a time, so there is one for each concurrent run."""

    suffixes = (".onnx", ".xml", ".pdmodel", ".tflite")
    precisions = tuple(_PRECISIONS)
    keys = ("shapes", "outputs")

    @classmethod
    def weight_files(cls, path: Path) -> list[Path]:
        return weight_files(path)

    @classmethod
    def bytes_to_open(cls, path: Path, options: ModelOptions) -> int:
        return (64 << 20) + super().bytes_to_open(path, options) * options.concurrency

    def __init__(self, path: Path, options: ModelOptions) -> None:
        graph = read_graph(path)
        if options.outputs:
            graph = cut(graph, options.outputs)
        if options.shapes:
            fix_shapes(graph, options.shapes)
        self.inputs = list(map(_port, port_names(graph.inputs, "input"), graph.inputs))
        names = options.outputs or port_names(graph.outputs, "output")
        self.outputs = list(map(_port, names, graph.outputs))
        try:
            compiled = [_compile(graph, options) for _ in range(options.concurrency)]
        except RuntimeError as error:
            raise load_error(path, error) from None
        self._requests = Instances(each.create_infer_request() for each in compiled)

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        with self._requests.borrow() as request:
            stop_if_cancelled()
            try:
                results = request.infer([feeds[port.name] for port in self.inputs])
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise MemoryError(reason_of(error)) from None
                raise InvalidArgumentError(
                    f"the model refuses this input: {reason_of(error)}"
                ) from None
        stop_if_cancelled()
        return [results[index] for index in range(len(self.outputs))]


def _compile(graph: Any, options: ModelOptions) -> Any:
    precision = _PRECISIONS[options.precision]
    settings = {
        "INFERENCE_NUM_THREADS": options.threads,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": precision,
    }
    compiled = core().compile_model(graph, "CPU", settings)
    if compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != precision:
        raise InvalidArgumentError(
            f"precision = {shown(options.precision)}, but OpenVINO cannot compute in it on this CPU"
        )
    return compiled


def _port(name: str, port: Any) -> ModelPort:
    if (dtype := port.element_type.to_dtype().name) not in NUMERIC:
        raise InvalidArgumentError(f"{name} is a tensor of {dtype}, which is not supported")
    shape = port.partial_shape
    sizes = list(shape) if shape.rank.is_static else []
    return ModelPort(name, dtype, tuple(s.get_length() if s.is_static else -1 for s in sizes))
