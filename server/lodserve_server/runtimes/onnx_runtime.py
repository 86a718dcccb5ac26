"""Runs ONNX models with ONNX Runtime."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lodserve_kernels._native import stop_if_cancelled
from lodserve_proto.dtypes import NUMERIC, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.arena import bytes_of_run
from lodserve_server.runtimes.model import Interruptible, ModelPort
from lodserve_server.runtimes.onnx_session import import_runtime, open_session

_DTYPES = {f"tensor({name})": name for name in (*NUMERIC, "string")}
_DTYPES |= {"tensor(float)": "float32", "tensor(double)": "float64"}
# ONNX Runtime has no exception type for a failed allocation, so we match the message.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory")


class OnnxModel:
    """An ONNX Runtime session.

    A run uses one thread for each of `cpus`, counting the calling thread. If `cpus` is empty, it
    uses only the calling thread.
    """

    def __init__(self, path: Path, cpus: Sequence[int] = (), *, pin: bool = False) -> None:
        self._runtime = import_runtime()
        self._session = open_session(path, cpus, pin=pin)
        self.inputs = [_port(node) for node in self._session.get_inputs()]
        self.outputs = [_port(node) for node in self._session.get_outputs() if node.type in _DTYPES]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        options = self._run_options()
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

    def measure(self, feeds: Mapping[str, Array]) -> int:
        return bytes_of_run(
            lambda: self._session.run(None, feeds), lambda: self.release_memory(feeds)
        )

    def release_memory(self, feeds: Mapping[str, Array]) -> None:
        """The arena shrinks only at the end of a run, so this makes a run that stops at once."""
        options = self._run_options()
        options.terminate = True
        with suppress(Exception):
            self._session.run(None, feeds, options)

    def _run_options(self) -> Any:
        options = self._runtime.RunOptions()
        # By default, the arena keeps the memory of the largest run for good.
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return options


def _port(node: Any) -> ModelPort:
    if node.type not in _DTYPES:
        raise InvalidArgumentError(
            f"the input {node.name} is a {node.type}, which is not supported"
        )
    shape = tuple(size if isinstance(size, int) and size > 0 else -1 for size in node.shape)
    return ModelPort(node.name, _DTYPES[node.type], shape)
