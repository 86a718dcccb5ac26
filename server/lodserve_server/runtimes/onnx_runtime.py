"""Runs ONNX models with ONNX Runtime, on the cores of the core plan only."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lodserve_kernels._native import stop_if_cancelled
from lodserve_proto.dtypes import NUMERIC, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.model import Interruptible, ModelPort

_DTYPES = {f"tensor({name})": name for name in (*NUMERIC, "string")}
_DTYPES |= {"tensor(float)": "float32", "tensor(double)": "float64"}
_FATAL_ONLY = 4
# ONNX Runtime has no exception type for a failed allocation, so we match the message.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory")


class OnnxModel:
    """An ONNX Runtime session.

    A run uses one thread for each of `cpus`, counting the calling thread. If `cpus` is empty, it
    uses only the calling thread.
    """

    def __init__(self, path: Path, cpus: Sequence[int] = (), *, pin: bool = False) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._runtime = runtime = import_extra("onnxruntime", "models")
        # ONNX Runtime also raises its errors as exceptions, so its log would only repeat them.
        runtime.set_default_logger_severity(_FATAL_ONLY)
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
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
            self._session = runtime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            reason = re.sub(
                r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/",
                "",
                str(error).replace(str(path), path.name),
            )
            raise InvalidArgumentError(f"{path.name} is not a usable model: {reason}") from None
        self._session.disable_fallback()
        self.inputs = [_port(node) for node in self._session.get_inputs()]
        self.outputs = [_port(node) for node in self._session.get_outputs() if node.type in _DTYPES]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        options = self._runtime.RunOptions()
        run.interrupt = lambda: setattr(options, "terminate", True)
        try:
            stop_if_cancelled()
            results: list[Array] = self._session.run([o.name for o in self.outputs], feeds, options)
        except Exception as error:
            stop_if_cancelled()
            if _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError(str(error)) from None
            raise
        finally:
            run.interrupt = None
        return results


def _port(node: Any) -> ModelPort:
    if node.type not in _DTYPES:
        raise InvalidArgumentError(
            f"the input {node.name} is a {node.type}, which is not supported"
        )
    shape = tuple(size if isinstance(size, int) and size > 0 else -1 for size in node.shape)
    return ModelPort(node.name, _DTYPES[node.type], shape)
