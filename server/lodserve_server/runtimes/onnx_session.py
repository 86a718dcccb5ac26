"""Opens a model's files as an ONNX Runtime session."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_server.machine.allocator import heap_room
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.model import ModelOptions, unusable
from lodserve_server.runtimes.onnx_files import BITS, StoredTensor, read_outline
from lodserve_server.runtimes.onnx_inlining import open_inlined, too_large_to_inline
from lodserve_server.runtimes.onnx_load_memory import peak_of_load
from lodserve_server.runtimes.onnx_providers import check_started, chosen_providers

_FATAL_ONLY = 4
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/")

# A message may give a place in the runtime's source, with the function and the failed condition.
_SOURCE = re.compile(
    r"\S+\.(?:cc|cpp|h|hpp):\d+ (?:.* was false\. ?|.*\)(?: const)?(?: \[.*?\])? (?=[A-Z])|\S+ )?"
)


def without_source(message: str) -> str:
    return _SOURCE.sub("", " ".join(message.split()))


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


def open_session(path: Path, wanted: ModelOptions) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # A memory pattern is kept for each shape of input, and doubles the memory of a run.
    options.enable_mem_pattern = False
    # Older versions of ONNX Runtime put the weights in the arena, which then cannot shrink.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.inter_op_num_threads = 1
    options.intra_op_num_threads = wanted.threads
    # The session's threads may spin between the nodes of a run, but must sleep between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if wanted.providers:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = chosen_providers(runtime, wanted)
    try:
        session = _load(path, options, providers)
    except LodserveError:
        raise
    except Exception as error:
        reason = re.sub(r"/proc/self/fd/\d+", lambda _: path.name, str(error))
        reason = without_source(_NOISE.sub("", reason))
        if wanted.providers:
            names = ", ".join(wanted.providers)
            raise InvalidArgumentError(f"{path.name} does not load on {names}: {reason}") from None
        raise unusable(path, reason) from None
    check_started(session, wanted)
    session.disable_fallback()
    return session


def _load(path: Path, options: Any, providers: list[tuple[str, dict[str, str]]]) -> Any:
    runtime = import_runtime()
    outline = read_outline(path)
    is_ort = outline.kind == "ort model"
    options.add_session_config_entry("session.load_model_format", "ORT" if is_ort else "ONNX")
    separate = too_large_to_inline(outline)
    with open_inlined(path, outline, separate) as fd:
        # ONNX Runtime copies these values, which must stay alive until it has done so.
        if values := [_read_value(tensor) for tensor in separate]:
            options.add_external_initializers([tensor.name for tensor in separate], values)
        # Under this name, ONNX Runtime can find no file beside the model to map.
        return runtime.InferenceSession(
            f"/proc/self/fd/{fd}", options, providers=providers, enable_fallback=False
        )


def _read_value(tensor: StoredTensor) -> Any:
    assert tensor.external
    path, start, size = tensor.external
    data = np.fromfile(path, np.uint8, size, offset=start)
    elements = data.view(f"u{BITS[tensor.data_type] // 8}").reshape(tensor.dims)
    return import_runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(elements, tensor.data_type)
