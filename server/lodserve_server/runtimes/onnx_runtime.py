"""Runs ONNX models with ONNX Runtime."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lodserve_kernels._native import stop_if_cancelled
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.arena import bytes_of_run
from lodserve_server.runtimes.model import Interruptible, Model, ModelOptions, ModelPort
from lodserve_server.runtimes.onnx_files import weight_files
from lodserve_server.runtimes.onnx_outputs import DTYPES, converted_outputs
from lodserve_server.runtimes.onnx_providers import describe_shares
from lodserve_server.runtimes.onnx_session import (
    bytes_to_open,
    import_runtime,
    open_session,
    without_source,
)

# ONNX Runtime has no exception type for a failed allocation, so we match the message.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory")
# ONNX Runtime raises these, from a module that is not public, when a node refuses its input.
_REFUSALS = ("InvalidArgument", "Fail", "RuntimeException")
_NODE = re.compile(r"while running (\S+) node")
_MAX_REASON = 400


class OnnxModel(Model):
    """An ONNX Runtime session."""

    suffixes = (".onnx", ".ort")
    keys = ("providers",)

    @classmethod
    def weight_files(cls, path: Path) -> list[Path]:
        return weight_files(path)

    @classmethod
    def bytes_to_open(cls, path: Path, options: ModelOptions) -> int:
        return bytes_to_open(path)

    def __init__(self, path: Path, options: ModelOptions) -> None:
        self._runtime = import_runtime()
        self._session = open_session(path, options)
        self.inputs = [_port(node) for node in self._session.get_inputs()]
        nodes = self._session.get_outputs()
        tensors = [_port(node) for node in nodes if node.type in DTYPES]
        self._fetched = [port.name for port in tensors]
        others = {node: converted_outputs(node, path) for node in nodes if node.type not in DTYPES}
        self._converted = [each for made in others.values() for each in made]
        self._fetched += [node.name for node, made in others.items() if made]
        self._tensor_count = len(tensors)
        # These come last, since a step's name alone stands for the first output that is a tensor.
        self.outputs = tensors + [each.port for each in self._converted]
        notes, warnings = describe_shares(self._session, options)
        self.notes = notes + [each.description for each in self._converted]
        if weights := self._session.get_overridable_initializers():
            warnings.append(
                f"{path.name} lists {len(weights)} of its weights as inputs, which can make it "
                "three times as slow; `lodserve tune` mends that"
            )
        self.warnings = warnings + [
            f"the output {node.name} is a {node.type}, which cannot be served"
            for node, made in others.items()
            if not made
        ]
        self.metadata = self._session.get_modelmeta().custom_metadata_map

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        options = self._run_options()
        run.interrupt = lambda: setattr(options, "terminate", True)
        try:
            stop_if_cancelled()
            results: list[Array] = self._session.run(self._fetched, feeds, options)
        except Exception as error:
            stop_if_cancelled()
            if _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError(str(error)) from None
            if type(error).__name__ in _REFUSALS:
                raise InvalidArgumentError(_refusal(str(error))) from None
            raise
        finally:
            run.interrupt = None
        made = [each.convert(results[self._fetched.index(each.source)]) for each in self._converted]
        return results[: self._tensor_count] + made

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


def _refusal(message: str) -> str:
    node = _NODE.search(message)
    reason = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message)
    reason = without_source(reason.rpartition("Status Message: ")[2])
    place = f"the model's {node[1]} node" if node else "the model"
    return f"{place} refuses this input: {reason[:_MAX_REASON] or 'a check of it failed'}"


def _port(node: Any) -> ModelPort:
    if node.type not in DTYPES:
        raise InvalidArgumentError(
            f"the input {node.name} is a {node.type}, which is not supported"
        )
    shape = tuple(size if isinstance(size, int) and size > 0 else -1 for size in node.shape)
    return ModelPort(node.name, DTYPES[node.type], shape)
