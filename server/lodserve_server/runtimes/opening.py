"""Loads a model on any runtime: within the core plan, from one version of its files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.wording import shown
from lodserve_server.machine.affinity import confined_to
from lodserve_server.machine.allocator import mapping_large_blocks
from lodserve_server.runtimes.model import Model, ModelOptions, unusable
from lodserve_server.runtimes.registry import (
    BUILT_IN,
    check_installed,
    default_runtime,
    runtime_named,
)
from lodserve_server.runtimes.wrong_files import is_onnx, why_wrong

_OPTIONAL_KEYS = ("providers", "shapes", "outputs")


def open_model(
    path: Path,
    options: ModelOptions | None = None,
    runtime: str | None = None,
    *,
    cpus: Sequence[int] = (),
    reserve: Callable[[int], None] = lambda size: None,
) -> Model:
    """The runtime's threads may use `cpus`, if any are given. `reserve` may refuse the memory."""
    options, name = options or ModelOptions(), runtime or runtime_for(path)
    model_class = runtime_named(name)
    try:
        _check_request(name, model_class, path, options)
        check_installed(name)
        with _unchanged(path, [path]), _unchanged(path, model_class.weight_files(path)):
            reserve(model_class.bytes_to_open(path, options))
            # The heap reuses few of the blocks that a load frees, which would double the peak.
            with mapping_large_blocks(), confined_to(cpus) if cpus else nullcontext():
                return model_class(path, options)
    except Exception as error:
        # A plug-in may read any kind of file, so only it can say what is wrong with one.
        if name in BUILT_IN and (reason := why_wrong(path)):
            raise unusable(path, reason) from None
        if isinstance(error, LodserveError | MemoryError):
            raise
        raise unusable(path, f"{name} says: {error}") from error


def runtime_for(path: Path) -> str:
    """The runtime of a step that names none. An ONNX file runs even under another's suffix."""
    name = default_runtime(path)
    return "onnxruntime" if name in BUILT_IN and is_onnx(path) else name


def weight_files(path: Path, runtime: str | None = None) -> list[Path]:
    return runtime_named(runtime or runtime_for(path)).weight_files(path)


def _check_request(name: str, runtime: type[Model], path: Path, options: ModelOptions) -> None:
    usual = runtime_for(path)
    if name != usual and path.suffix.lower() not in runtime.suffixes:
        raise InvalidArgumentError(
            f"the runtime {name} reads {', '.join(runtime.suffixes)} files, not {path.name}"
            + f", which is for {usual}" * (path.suffix.lower() in _suffixes_of(usual))
        )
    if options.precision not in runtime.precisions:
        raise InvalidArgumentError(
            f"precision = {shown(options.precision)}, but {name} computes in "
            + " or ".join(runtime.precisions)
            + "; int8 needs a quantised file, which `lodserve tune` makes"
            * (options.precision.endswith("int8"))
        )
    for key in _OPTIONAL_KEYS:
        if getattr(options, key) and key not in runtime.keys:
            raise InvalidArgumentError(f"the runtime {name} does not take the key {key}")


def _suffixes_of(name: str) -> tuple[str, ...]:
    return BUILT_IN[name].suffixes if name in BUILT_IN else runtime_named(name).suffixes


@contextmanager
def _unchanged(model: Path, files: list[Path]) -> Iterator[None]:
    """Refuses a load that may have read parts of two versions, whatever else came of it."""
    before = {file: _version(file) for file in files}
    try:
        yield
    finally:
        for file, version in before.items():
            if _version(file) != version:
                raise unusable(model, f"{file.name} changed while it was being read") from None


def _version(file: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        stat = file.stat()
        return stat.st_ino, stat.st_size, stat.st_ctime_ns
    return None
