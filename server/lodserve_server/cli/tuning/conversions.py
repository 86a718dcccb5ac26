"""Makes other files of an ONNX model. Everything here runs in a child process."""

import os
import pickle
import platform
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.tuning.child import ending
from lodserve_server.machine.kernel_files import read_text
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.model import ModelOptions
from lodserve_server.runtimes.onnx_session import import_runtime
from lodserve_server.runtimes.opening import open_model

MENDED, STATIC, DYNAMIC, NCNN = "mended", "int8", "dynamic-int8", "ncnn"

_PRODUCTS = ("MatMul", "Gemm")
_WEIGHTED = ("Conv", "ConvTranspose", *_PRODUCTS)
_QUANTISED = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "MatMulNBits"}
_PER_CHANNEL_OPSET = 13
_UNLISTED_WEIGHTS_IR = 4
_FIRST_AXIS = "-23303=1,0"  # This is how a .param file gives a Squeeze layer the axes [0].


def suitable(path: Path) -> list[str]:
    """The conversions that may speed this model up."""
    graph = import_extra("onnx", "tune").load(path, load_external_data=False).graph
    count = Counter(node.op_type for node in graph.node)
    found = [MENDED] * bool(_listed_weights(graph))
    if _QUANTISED & count.keys():
        return found
    products = sum(count[kind] for kind in _PRODUCTS)
    # A transformer's activations have outliers, which a range fixed in advance serves poorly.
    has_attention = count["Softmax"] and products > 2
    if count["Conv"] or (products and not has_attention):
        found.append(STATIC)
    if has_attention or count["LSTM"] or (products and not count["Conv"]):
        found.append(DYNAMIC)
    return [*found, NCNN]


def find_pnnx() -> str | None:
    """The script that pnnx's package installs imports torch, but the program inside it does not."""
    folders = [str(Path(entry) / "pnnx") for entry in sys.path if entry]
    return shutil.which("pnnx", path=os.pathsep.join(folders)) or shutil.which("pnnx")


def convert(
    kind: str, source: Path, folder: Path, feeds: Path, shapes: Mapping[str, Sequence[int]]
) -> list[Path]:
    """Returns the new files, the model first. `feeds` holds the model's inputs for calibration."""
    os.chdir(folder)  # The converters leave files in the working directory.
    model, result = _mended(source), folder / f"{kind}.onnx"
    if kind == NCNN:
        return _to_ncnn(model, folder, shapes)
    if kind == MENDED:
        import_extra("onnx", "tune").save(model, result)
    else:
        _quantise(model, result, feeds if kind == STATIC else None)
    return [result]


def _listed_weights(graph: Any) -> list[Any]:
    weights = {tensor.name for tensor in graph.initializer}
    return [port for port in graph.input if port.name in weights]


def _mended(source: Path) -> Any:
    model = import_extra("onnx", "tune").load(source)
    for port in _listed_weights(model.graph):
        model.graph.input.remove(port)
    model.ir_version = max(model.ir_version, _UNLISTED_WEIGHTS_IR)
    return model


def _quantise(model: Any, result: Path, feeds: Path | None) -> None:
    import_runtime()
    onnx, tools = import_extra("onnx", "tune"), import_extra("onnxruntime.quantization", "tune")
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    plain, folded = result.with_name("plain.onnx"), result.with_name("folded.onnx")
    onnx.save(model, plain)
    _fold(plain, folded)
    common = {"per_channel": True, "reduce_range": _saturates()}
    if feeds is None:
        kinds = [*_PRODUCTS, "LSTM"]
        tools.quantize_dynamic(folded, result, op_types_to_quantize=kinds, **common)
        return
    model = onnx.load(folded)
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"  # Nodes are excluded by name, which may be missing.
    kernels = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in model.graph.initializer:
        if tensor.name in kernels and tensor.data_type == onnx.TensorProto.FLOAT:
            weights = rounded_kernels(
                onnx.numpy_helper.to_array(tensor), 64 if _saturates() else 127
            )
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    onnx.save(model, folded)
    batches = iter(pickle.loads(feeds.read_bytes()))
    is_arm = platform.machine() == "aarch64"
    tools.quantize_static(
        folded,
        result,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        quant_format=tools.QuantFormat.QDQ,
        activation_type=tools.QuantType.QInt8 if is_arm else tools.QuantType.QUInt8,
        nodes_to_exclude=_after_last_weights(model.graph),
        **common,
    )


def rounded_kernels(weights: Array, levels: int) -> Array:
    """Rounds to the quantiser's own steps, but so that each kernel keeps its sum.

    Neighbouring pixels are alike, so the errors of a kernel that is rounded plainly add up.
    """
    kernels = weights.reshape(*weights.shape[:2], -1).astype(np.float64)
    step = np.maximum(abs(kernels).max((1, 2), keepdims=True), 1e-30) / levels
    rounded = np.rint(kernels / step)
    errors = rounded - kernels / step
    excess = np.rint(errors.sum(2, keepdims=True))
    # The weights that were rounded furthest in the direction of the excess go the other way.
    ranks = (-errors * np.sign(excess)).argsort(2).argsort(2)
    rounded -= np.sign(excess) * (ranks < abs(excess))
    result: Array = (rounded * step).reshape(weights.shape).astype(weights.dtype)
    return result


def _fold(source: Path, result: Path) -> None:
    """Folds constants and batch normalisation into the weights, using only standard operators."""
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(result)
    runtime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])


def _saturates() -> bool:
    """Without VNNI, x86 adds 8-bit products in 16 bits, so the weights must keep to 7."""
    return platform.machine() == "x86_64" and "vnni" not in read_text(Path("/proc/cpuinfo"))


def _after_last_weights(graph: Any) -> list[str]:
    """These nodes cost little, and often join scores and coordinates, which need other scales."""
    feeds_weights, tail = set[str](), []
    for node in reversed(graph.node):
        if node.op_type in _WEIGHTED or feeds_weights.intersection(node.output):
            feeds_weights.update(node.input)
        else:
            tail.append(node.name)
    return tail


def _to_ncnn(model: Any, folder: Path, shapes: Mapping[str, Sequence[int]]) -> list[Path]:
    import_extra("onnx", "tune").save(model, folder / "source.onnx")
    sizes = ",".join(str(list(shapes[port.name])).replace(" ", "") for port in model.graph.input)
    command = [find_pnnx() or "pnnx", "source.onnx", f"inputshape={sizes}", "fp16=0"]
    command += [f"ncnnparam={NCNN}.param", f"ncnnbin={NCNN}.bin"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    param = folder / f"{NCNN}.param"
    if done.returncode or not param.exists():
        last = done.stderr.strip().splitlines()[-1:]
        raise InvalidArgumentError(": ".join([f"pnnx {ending(done.returncode)}", *last]))
    restore_ports(param, model.graph, shapes)
    return [param, param.with_suffix(".bin")]


def restore_ports(param: Path, graph: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    """Gives the numbered ports in pnnx's file the names and ranks that the ONNX graph's have."""
    inputs = {f"in{number}": port for number, port in enumerate(graph.input)}
    outputs = {f"out{number}": port for number, port in enumerate(graph.output)}
    names = {blob: port.name for blob, port in (inputs | outputs).items()}
    sizes = {blob: tuple(shapes[names[blob]]) for blob in inputs}
    squeezes = []
    for made in open_model(param, ModelOptions(shapes=sizes, outputs=tuple(outputs))).outputs:
        rank = len(outputs[made.name].type.tensor_type.shape.dim)
        # pnnx sometimes keeps the batch axis in a blob, and the runtime then adds a second one.
        if len(made.shape) == rank + 1 and made.shape[1] == 1:
            blobs = f"blob/{made.name} {names.pop(made.name)}"
            squeezes.append(f"Squeeze squeeze/{made.name} 1 1 {blobs} {_FIRST_AXIS}")
    magic, counts, *layers = (line.split() for line in param.read_text().splitlines())
    for words in layers:
        end = 4 + int(words[2]) + int(words[3])
        words[4:end] = [names.get(blob, f"blob/{blob}") for blob in words[4:end]]
    counts = [str(int(count) + len(squeezes)) for count in counts]
    lines = [*map(" ".join, [magic, counts, *layers]), *squeezes]
    param.write_text("\n".join(lines) + "\n", "utf-8")
