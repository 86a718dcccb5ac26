"""The runtimes by name: ours, and those that other packages add through an entry point."""

from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import unknown_name
from lodserve_server.runtimes.extras import missing_extra
from lodserve_server.runtimes.model import Model

ENTRY_POINT_GROUP = "lodserve.runtimes"


class BuiltIn(NamedTuple):
    model_class: str
    library: str  # The module that the extra installs.
    extra: str
    suffixes: tuple[str, ...]  # Those for which it is the default.


BUILT_IN = {
    "onnxruntime": BuiltIn("onnx_runtime:OnnxModel", "onnxruntime", "models", (".onnx", ".ort")),
    "openvino": BuiltIn("openvino:OpenVinoModel", "openvino", "openvino", (".xml", ".pdmodel")),
    "ncnn": BuiltIn("ncnn:NcnnModel", "ncnn", "ncnn", (".param",)),
    "litert": BuiltIn("litert:LiteRtModel", "ai_edge_litert", "litert", (".tflite",)),
}


def plug_ins() -> dict[str, EntryPoint]:
    """A plug-in cannot replace a built-in runtime."""
    found = entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: entry for entry in found if entry.name not in BUILT_IN}


def runtime_named(name: str) -> type[Model]:
    """Imports the runtime's class. A built-in one imports its library only to load a model."""
    if name in BUILT_IN:
        entry = EntryPoint(name, f"{__package__}.{BUILT_IN[name].model_class}", ENTRY_POINT_GROUP)
    elif name in (others := plug_ins()):
        entry = others[name]
    else:
        raise InvalidArgumentError(unknown_name("runtime", name, [*BUILT_IN, *others]))
    try:
        runtime = entry.load()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise InvalidArgumentError(f"the runtime {name} cannot be imported: {problem}") from error
    if not (isinstance(runtime, type) and issubclass(runtime, Model)):
        raise InvalidArgumentError(f"the runtime {name} is not a subclass of lodserve_server.Model")
    return runtime


def check_installed(name: str) -> None:
    """Names a built-in runtime's missing extra, without importing its library."""
    if (built_in := BUILT_IN.get(name)) and not find_spec(built_in.library):
        raise missing_extra(built_in.library, built_in.extra)


def default_runtime(path: Path) -> str:
    """The name of the runtime that a file's suffix picks. An unknown suffix stands for ONNX."""
    suffix = path.suffix.lower()
    for name, built_in in BUILT_IN.items():
        if suffix in built_in.suffixes:
            return name
    for name in plug_ins():
        try:
            if suffix in runtime_named(name).suffixes:
                return name
        except InvalidArgumentError:
            continue  # A broken plug-in must not keep other models from loading.
    return "onnxruntime"
