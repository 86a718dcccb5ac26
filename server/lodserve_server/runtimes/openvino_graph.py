"""Reads a model's files as an OpenVINO graph, and names its ports."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lodserve_kernels.registry import OPERATORS
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import unknown_name
from lodserve_server.runtimes import onnx_files
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.model import unusable

_WEIGHTS = {".xml": ".bin", ".pdmodel": ".pdiparams"}
# OpenVINO has no exception type for a failed allocation, so we match the message.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate|Cannot allocate|out of memory", re.I)
_SOURCE = re.compile(
    r"(?:Exception from|Check '.*' (?:failed )?at) \S+:\d+:?|FrontEnd API failed with \w+:?|/\S+/"
)
_UNKNOWN_OPERATOR = re.compile(r"No (?:creator|translator) found for (\S+) node")
_RESULT_SUFFIX = re.compile(r"/(?:sink_port_\d+|Result)$")
_MAX_REASON = 400


def import_openvino() -> Any:
    # Importing OpenVINO reports to Google Analytics, unless it cannot import this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_extra("openvino", "openvino")


@cache
def core() -> Any:
    made = import_openvino().Core()
    # A write to a mapped weight file would change the answers, and a truncation raise SIGBUS.
    made.set_property({"ENABLE_MMAP": False})
    return made


def weight_files(path: Path) -> list[Path]:
    if (suffix := path.suffix.lower()) in _WEIGHTS:
        return [path.with_suffix(_WEIGHTS[suffix])]
    return onnx_files.weight_files(path) if suffix == ".onnx" else []


def read_graph(path: Path) -> Any:
    """Returns an `openvino.Model` that no longer needs the files."""
    reader = core()
    for file in (path, *weight_files(path)):
        if not os.access(file, os.R_OK):
            which = "it" if file == path else f"its weight file {file.name!r}"
            raise unusable(path, f"{which} {'may not be read' if file.exists() else 'is missing'}")
    try:
        return reader.read_model(path)
    except RuntimeError as error:
        raise load_error(path, error) from None


def load_error(path: Path, error: Exception) -> Exception:
    if is_out_of_memory(error):
        return MemoryError(reason_of(error))
    if not (unknown := _UNKNOWN_OPERATOR.search(str(error))):
        return unusable(path, reason_of(error))
    name = unknown[1]
    if path.suffix.lower() == ".tflite":
        route = 'run it with runtime = "litert"'
    elif name in OPERATORS:
        route = f'export the network without it, and add a step with op = "{name}"'
    else:
        route = "export the network without it"
    return unusable(path, f"OpenVINO cannot run its operator {name}: {route}")


def is_out_of_memory(error: Exception) -> bool:
    return bool(_OUT_OF_MEMORY.search(str(error)))


def reason_of(error: Exception) -> str:
    """OpenVINO's message on one line, without the places in its source."""
    return " ".join(_SOURCE.sub("", str(error)).split())[:_MAX_REASON] or "a check of it failed"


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
        choices = [*sorted(port.names, key=lambda name: (name != own, name)), f"{kind}_{index}"]
        names.append(next(name for name in choices if name not in names))
    return names
