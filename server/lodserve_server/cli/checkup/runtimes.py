"""Which model runtimes are installed. It imports no built-in one's library but ONNX Runtime."""

from dataclasses import dataclass
from importlib import metadata

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.onnx_session import import_runtime
from lodserve_server.runtimes.registry import BUILT_IN, check_installed, plug_ins, runtime_named


@dataclass(frozen=True)
class Runtime:
    name: str
    suffixes: tuple[str, ...]
    version: str | None  # This is None if the runtime cannot be used.
    problem: str | None = None
    providers: tuple[str, ...] = ()


def read_runtimes() -> list[Runtime]:
    return [_read_runtime(name) for name in (*BUILT_IN, *plug_ins())]


def _read_runtime(name: str) -> Runtime:
    suffixes: tuple[str, ...] = ()
    try:
        suffixes = runtime_named(name).suffixes
        if name not in BUILT_IN:
            package = plug_ins()[name].dist
            return Runtime(name, suffixes, package.version if package else "unknown")
        if name == "onnxruntime":
            library = import_runtime()
            providers = tuple(library.get_available_providers())
            return Runtime(name, suffixes, library.__version__, providers=providers)
        check_installed(name)
        return Runtime(name, suffixes, metadata.version(BUILT_IN[name].library))
    except InvalidArgumentError as error:
        return Runtime(name, suffixes, None, str(error))
