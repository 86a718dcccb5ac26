"""Opens a model's files as an ONNX Runtime session, on the cores of the core plan only."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.extras import import_extra

_FATAL_ONLY = 4
# While it loads, ONNX Runtime holds some weights both as read and as laid out for its kernels.
_LOAD_BYTES_PER_BYTE = 1.7


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_extra("onnxruntime", "models")
    # ONNX Runtime also raises its errors as exceptions, so its log would only repeat them.
    runtime.set_default_logger_severity(_FATAL_ONLY)
    return runtime


def bytes_to_open(path: Path) -> int:
    """The most memory that `open_session` takes for this model."""
    return int(path.stat().st_size * _LOAD_BYTES_PER_BYTE)


def open_session(path: Path, cpus: Sequence[int], *, pin: bool) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # A memory pattern is kept for each shape of input, and doubles the memory of a run.
    options.enable_mem_pattern = False
    options.inter_op_num_threads = 1
    options.intra_op_num_threads = max(len(cpus), 1)
    # The session's threads may spin between the nodes of a run, but must sleep between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if pin and len(cpus) > 1:
        # The calling thread may be on any of these cores, so each other thread may use them
        # all. ONNX Runtime numbers CPUs from 1.
        group = ",".join(str(cpu + 1) for cpu in cpus)
        affinities = ";".join([group] * (len(cpus) - 1))
        options.add_session_config_entry("session.intra_op_thread_affinities", affinities)
    try:
        session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        reason = re.sub(
            r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/",
            "",
            str(error).replace(str(path), path.name),
        )
        raise InvalidArgumentError(f"{path.name} is not a usable model: {reason}") from None
    session.disable_fallback()
    return session
