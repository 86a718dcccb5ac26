"""The other libraries, each set up to be fast: one thread, float32, inputs bound beforehand.

Only the call is timed. Conversions to and from a library's own tensors are not.
"""

import importlib
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

import numpy as np

from lodserve_proto.tensor import as_tensors

MODULES = {
    "NumPy": "numpy",
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "Paddle": "paddle",
    "OpenCV": "cv2",
    "Pillow": "PIL",
}
OPSET = 19

# Both would report their use over the network. Without its telemetry package OpenVINO uses a stub.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@dataclass
class Peer:
    """`prepare(inputs)` gives the call to time, and a function from its result to the outputs."""

    column: str
    prepare: Callable
    tidy: Callable | None = None
    also_needs: tuple[str, ...] = ()

    @property
    def installed(self):
        return all(map(find_spec, (MODULES[self.column], *self.also_needs)))


def numpy(function, *args, tidy=None):
    """Times `function(*args)`."""
    return Peer("NumPy", lambda _: (partial(function, *args), _as_is), tidy)


def opencv(function, *args, tidy=None):
    """Times `function(cv2, *args)`."""

    def prepare(_):
        cv2 = _load("cv2")
        cv2.setNumThreads(1)
        return partial(function, cv2, *args), _as_is

    return Peer("OpenCV", prepare, tidy)


def pillow(function, pixels):
    """Times `function(PIL.Image, image)`, with `pixels` as Pillow's image."""

    def prepare(_):
        module = _load("PIL.Image")
        return partial(function, module, module.fromarray(pixels)), _as_is

    return Peer("Pillow", prepare)


def paddle(function, *args, tidy=None):
    """Times `function(paddle, *args, **inputs)`, with the row's inputs as Paddle's tensors.

    Call `paddle._C_ops` or `paddle._legacy_C_ops`, which skip the checks of its Python layer.
    """

    def prepare(inputs):
        library = _load("paddle")

        def convert(tensor):
            if isinstance(tensor, list):
                return [convert(item) for item in tensor]
            converted = library.to_tensor(tensor.data)
            converted.get_tensor().set_lod([level.tolist() for level in tensor.lod])
            return converted

        tensors = {slot: convert(tensor) for slot, tensor in as_tensors(inputs).items()}
        return partial(function, library, *args, **tensors), _as_is

    return Peer("Paddle", prepare, tidy)


@dataclass
class Constant:
    """An input of an ONNX node that is part of the model, as it would be in an export."""

    value: np.ndarray


def onnx(op_type, *inputs, outputs=1, tidy=None, **attrs):
    """ONNX Runtime and OpenVINO on one node. An input is an array, a Constant or None."""
    feeds = {f"in{i}": x for i, x in enumerate(inputs) if isinstance(x, np.ndarray)}
    model = cache(partial(_one_node_model, op_type, inputs, outputs, attrs))

    def on_onnxruntime(_):
        return _onnxruntime_call(model(), feeds)

    def on_openvino(_):
        return _openvino_call(_openvino_core().read_model(model()), feeds.values())

    return [
        Peer("ONNX Runtime", on_onnxruntime, tidy, ("onnx",)),
        Peer("OpenVINO", on_openvino, tidy, ("onnx",)),
    ]


def openvino(build, *arrays, tidy=None):
    """Times the node that `build(opset13, *parameters)` returns, for what ONNX has no node for."""

    def prepare(_):
        opset = _load("openvino.opset13")
        parameters = [opset.parameter(array.shape, array.dtype) for array in arrays]
        model = _load("openvino").Model(build(opset, *parameters).outputs(), parameters)
        return _openvino_call(model, arrays)

    return Peer("OpenVINO", prepare, tidy)


def versions(columns):
    return {column: _load(MODULES[column]).__version__.split("-")[0] for column in columns}


def _as_is(result):
    return result


def _load(module):
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(module)


def _one_node_model(op_type, inputs, outputs, attrs):
    helper, from_array = _load("onnx.helper"), _load("onnx.numpy_helper").from_array
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    results = [f"out{i}" for i in range(outputs)]
    named = list(zip(names, inputs, strict=True))
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attrs)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in named
            if isinstance(x, np.ndarray)
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [from_array(np.asarray(x.value), name) for name, x in named if isinstance(x, Constant)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=9)
    return _load("onnx.shape_inference").infer_shapes(model).SerializeToString()


def _onnxruntime_call(model, feeds):
    onnxruntime = _load("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    return partial(session.run_with_iobinding, binding), lambda _: binding.copy_outputs_to_cpu()


@cache
def _openvino_core():
    return _load("openvino").Core()


def _openvino_call(model, arrays):
    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = _openvino_core().compile_model(model, "CPU", settings).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, _load("openvino").Tensor(array, shared_memory=True))
    return partial(request.infer, share_outputs=True), lambda result: result.to_tuple()
