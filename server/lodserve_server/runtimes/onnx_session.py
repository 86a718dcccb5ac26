"""Opens a model's files as an ONNX Runtime session, on the cores of the core plan only."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lodserve_proto.errors import LodserveError
from lodserve_server.machine.allocator import heap_room, mapping_large_blocks
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.onnx_files import BITS, StoredTensor, read_outline, unusable
from lodserve_server.runtimes.onnx_inlining import open_inlined, too_large_to_inline
from lodserve_server.runtimes.onnx_load_memory import peak_of_load

_FATAL_ONLY = 4
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/")


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_extra("onnxruntime", "models")
    # ONNX Runtime also raises its errors as exceptions, so its log would only repeat them.
    runtime.set_default_logger_severity(_FATAL_ONLY)
    return runtime


def bytes_to_open(path: Path) -> int:
    """The most memory that `open_session` takes for this model."""
    outline = read_outline(path)
    separate = sum(t.external.size for t in too_large_to_inline(outline) if t.external)
    return peak_of_load(outline, heap_room()) + separate


def open_session(path: Path, cpus: Sequence[int], *, pin: bool) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # A memory pattern is kept for each shape of input, and doubles the memory of a run.
    options.enable_mem_pattern = False
    # Older versions of ONNX Runtime put the weights in the arena, which then cannot shrink.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.inter_op_num_threads = 1
    options.intra_op_num_threads = max(len(cpus), 1)
    # The session's threads may spin between the nodes of a run, but must sleep between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    is_pinned = pin and len(cpus) > 1
    try:
        # The heap reuses few of the blocks that a load frees, which would nearly double the peak.
        with mapping_large_blocks(), _confined_to(cpus) if is_pinned else nullcontext():
            session = _load(path, options)
    except LodserveError:
        raise
    except Exception as error:
        reason = re.sub(r"/proc/self/fd/\d+", lambda _: path.name, str(error))
        raise unusable(path, _NOISE.sub("", reason)) from None
    session.disable_fallback()
    return session


def _load(path: Path, options: Any) -> Any:
    runtime = import_runtime()
    with _unchanged(path, [path]):
        outline = read_outline(path)
        is_ort = outline.kind == "ort model"
        options.add_session_config_entry("session.load_model_format", "ORT" if is_ort else "ONNX")
        separate = too_large_to_inline(outline)
        with _unchanged(path, outline.weight_files()), open_inlined(path, outline, separate) as fd:
            # ONNX Runtime copies these values, which must stay alive until it has done so.
            if values := [_read_value(tensor) for tensor in separate]:
                options.add_external_initializers([tensor.name for tensor in separate], values)
            # Under this name, ONNX Runtime can find no file beside the model to map.
            return runtime.InferenceSession(
                f"/proc/self/fd/{fd}", options, providers=["CPUExecutionProvider"]
            )


def _read_value(tensor: StoredTensor) -> Any:
    assert tensor.external
    path, start, size = tensor.external
    data = np.fromfile(path, np.uint8, size, offset=start)
    elements = data.view(f"u{BITS[tensor.data_type] // 8}").reshape(tensor.dims)
    return import_runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(elements, tensor.data_type)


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


@contextmanager
def _confined_to(cpus: Sequence[int]) -> Iterator[None]:
    """Threads that start in this block inherit `cpus`, and each may use them all.

    ONNX Runtime's own setting for this is a string too short for the cores of a large machine.
    """
    before = os.sched_getaffinity(0)
    # As with the workers, a system that forbids pinning leaves the threads unpinned.
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)
