"""Reads a model's files as an OpenVINO graph, and cuts, reshapes and describes that."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lodserve_kernels.registry import OPERATORS
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import unknown_name
from lodserve_server.runtimes.model import unusable
from lodserve_server.runtimes.openvino_files import check_files
from lodserve_server.runtimes.openvino_library import import_openvino, library, reason_of

_UNKNOWN_OPERATOR = re.compile(
    r"No (?:creator|translator) found for (\S+) node|No conversion rule found for operations: (.+)"
)
_RESULT_SUFFIX = re.compile(r"/(?:sink_port_\d+|Result)$")
# OpenVINO names an unnamed port after a count of all the nodes that its process has made.
_GENERATED = re.compile(r"(?:Result|Parameter)_\d+")


def read_graph(path: Path) -> Any:
    """Returns an `openvino.Model` that no longer needs the files."""
    core = library().core
    check_files(path)
    try:
        return core.read_model(path)
    except RuntimeError as error:
        raise unusable(path, _why_unreadable(path, error)) from None


def _why_unreadable(path: Path, error: Exception) -> str:
    if "Unable to read the model" in str(error):
        return "OpenVINO does not know its format"
    if not (unknown := _UNKNOWN_OPERATOR.search(str(error))):
        return reason_of(error)
    name = unknown[1] or unknown[2]
    if other := {".tflite": "litert", ".onnx": "onnxruntime"}.get(path.suffix.lower()):
        route = f'run it with runtime = "{other}"'
    elif name in OPERATORS:
        route = f'export the network without it, and add a step with op = "{name}"'
    else:
        route = "export the network without it, and do its work in a Python step"
    return f"OpenVINO cannot run its operator {name}: {route}"


def cut(graph: Any, names: Sequence[str]) -> Any:
    """The part of the graph that computes the tensors of these names."""
    ports = (port for node in graph.get_ordered_ops() for port in node.outputs())
    tensors = {name: port for port in ports for name in port.names if port.target_inputs}
    for name, result in zip(port_names(graph.outputs, "output"), graph.results, strict=True):
        tensors[name] = result.input_value(0)
    for name in names:
        if name not in tensors:
            raise InvalidArgumentError(f"outputs: {unknown_name('tensor', name, sorted(tensors))}")
    ends = [tensors[name] for name in names]
    needed, waiting = set(), [end.node for end in ends]
    while waiting:
        if (node := waiting.pop()).name not in needed:
            needed.add(node.name)
            waiting += [value.node for value in node.input_values()]
    inputs = [each for each in graph.get_parameters() if each.name in needed]
    return import_openvino().Model(ends, inputs)


def fix_shapes(graph: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    ports = dict(zip(port_names(graph.inputs, "input"), graph.inputs, strict=True))
    for name, shape in shapes.items():
        if name not in ports:
            raise InvalidArgumentError(f"shapes: {unknown_name('model input', name, ports)}")
        own = ports[name].partial_shape
        if own.rank.is_static and len(own) != len(shape):
            raise InvalidArgumentError(
                f"shapes: {name} = {list(shape)}, but that input has {len(own)} dimensions"
            )
    try:
        graph.reshape(
            {ports[name]: import_openvino().PartialShape(list(s)) for name, s in shapes.items()}
        )
    except RuntimeError as error:
        raise InvalidArgumentError(f"shapes: the model refuses them: {reason_of(error)}") from None


def port_names(ports: Sequence[Any], kind: str) -> list[str]:
    """A tensor has a set of names, among which its node's name points to the file's own."""
    names: list[str] = []
    for index, port in enumerate(ports):
        own = _RESULT_SUFFIX.sub("", port.node.friendly_name)
        given = (name for name in port.names if not _GENERATED.fullmatch(name))
        choices = [*sorted(given, key=lambda name: (name != own, name)), f"{kind}_{index}"]
        names.append(next(name for name in choices if name not in names))
    return names


def metadata_of(graph: Any) -> dict[str, str]:
    """An ONNX file's properties are under `framework`, and an IR's usually under `model_info`."""
    found: dict[str, str] = {}
    for section in ("framework", "model_info"):
        held = graph.has_rt_info(section) and graph.get_rt_info(section).value
        if isinstance(held, dict):
            found |= {key: str(value) for key, value in held.items() if not isinstance(value, dict)}
    return found
