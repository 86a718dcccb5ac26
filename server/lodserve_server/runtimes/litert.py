"""Runs .tflite models with LiteRT."""

import ctypes
import errno
import functools
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lodserve_kernels._native import stop_if_cancelled
from lodserve_proto.dtypes import NUMPY_DTYPES, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.machine.affinity import confined_to
from lodserve_server.runtimes.arena import peak_of_run
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.instances import Instances
from lodserve_server.runtimes.model import Interruptible, Model, ModelOptions, ModelPort, unusable
from lodserve_server.runtimes.ports import check_feeds, check_names, fits
from lodserve_server.runtimes.trial_load import try_load
from lodserve_server.settings import MIB

_LIBRARY_BYTES = 40 * MIB  # For its import here, and for the process that tries the load.
_INTERPRETER_BYTES = 2 * MIB
# Each interpreter packs the weights anew, after widening those in float16.
_COPIES_IN_INTERPRETER = 5
_SOURCE = re.compile(r"\S+\.(?:cc|h):\d+ ")
_MAX_REASON = 400
_TRIAL = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model_content=sys.stdin.buffer.read())
interpreter.get_input_details(), interpreter.get_output_details()
interpreter.allocate_tensors()
"""
_errno_place = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int))(
    ("__errno_location", ctypes.CDLL(None))
)
_quiet_lock = threading.Lock()


class _Tensor(NamedTuple):
    """An input or an output in the file. Its `scale` is 0 unless it is quantised."""

    port: ModelPort
    place: int
    dtype: Any
    scale: float
    zero_point: int

    def stored(self, values: Array) -> Array:
        if not self.scale:
            return np.require(values, self.dtype, ["C", "A"])
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            steps = np.nan_to_num(np.asarray(values / np.float32(self.scale)), copy=False)
        np.rint(steps, out=steps)
        np.clip(steps, limits.min - self.zero_point, limits.max - self.zero_point, out=steps)
        steps += self.zero_point
        return steps.astype(self.dtype, order="C")

    def real(self, values: Array) -> Array:
        if not self.scale:
            return values
        return np.asarray((values.astype(np.float32) - self.zero_point) * np.float32(self.scale))


class _Runner:
    """An interpreter, with the shapes that it is ready for. It has none after a failure."""

    def __init__(self) -> None:
        self.interpreter: Any = None
        self.shapes: list[tuple[int, ...]] = []
        self.has_grown = False
        self.in_use = threading.Lock()


class LiteRtModel(Model):
    """LiteRT interpreters. A quantised input or output is a float32 port with a `value_range`."""

    suffixes = (".tflite",)
    keys = ("shapes",)

    @classmethod
    def bytes_to_open(cls, path: Path, options: ModelOptions) -> int:
        size = path.stat().st_size
        each = _INTERPRETER_BYTES + _COPIES_IN_INTERPRETER * size
        return _LIBRARY_BYTES + 2 * size + options.concurrency * each

    def __init__(self, path: Path, options: ModelOptions) -> None:
        self._library = import_extra("ai_edge_litert.interpreter", "litert")
        self._threads, self._cpus = options.threads, sorted(os.sched_getaffinity(0))
        # LiteRT would map a file that it opened itself, and a later write would reach the model.
        self._content = path.read_bytes()
        if self._content[4:8] != b"TFL3":
            raise unusable(path, "it is not in the .tflite format")
        try_load(path, "LiteRT", _TRIAL, self._content)
        _errno_place()[0] = 0
        try:
            with _quiet():
                self._load(options)
        except (ValueError, RuntimeError) as error:
            raise unusable(path, _reason(error)) from None
        self.inputs = [tensor.port for tensor in self._inputs]
        self.outputs = [tensor.port for tensor in self._outputs]
        self.notes = [
            f"{tensor.port.name} is quantised to {np.dtype(tensor.dtype)}, "
            f"for real values from {limits[0]:.4g} to {limits[1]:.4g}"
            for tensor in (*self._inputs, *self._outputs)
            if (limits := tensor.port.value_range)
        ]

    def _load(self, options: ModelOptions) -> None:
        interpreter = self._interpreter()
        inputs, outputs = _named_details(interpreter)
        check_names(options.shapes, list(inputs))
        self._inputs = [_tensor(name, d, options.shapes.get(name)) for name, d in inputs.items()]
        self._outputs = [_tensor(name, detail, None) for name, detail in outputs.items()]
        self._first_shapes = [
            tuple(np.where(np.less(tensor.port.shape, 0), detail["shape"], tensor.port.shape))
            for tensor, detail in zip(self._inputs, inputs.values(), strict=True)
        ]
        del interpreter
        self._all_runners = [_Runner() for _ in range(options.concurrency)]
        for runner in self._all_runners:
            self._renew(runner)
        self._runners = Instances(self._all_runners)

    def _interpreter(self) -> Any:
        return self._library.Interpreter(model_content=self._content, num_threads=self._threads)

    def _renew(self, runner: _Runner) -> None:
        runner.interpreter = None  # The old one's memory goes first.
        runner.interpreter, runner.shapes, runner.has_grown = self._interpreter(), [], False
        # The shapes that a file stores for open dimensions need not suit its operators.
        is_open = any(-1 in tensor.port.shape for tensor in self._inputs)
        try:
            self._resize(runner, self._first_shapes)
        except RuntimeError as error:
            if not is_open or "custom op" in str(error):
                raise
            runner.interpreter = self._interpreter()

    def _resize(self, runner: _Runner, shapes: list[tuple[int, ...]]) -> None:
        for tensor, shape in zip(self._inputs, shapes, strict=True):
            runner.interpreter.resize_tensor_input(tensor.place, np.array(shape, np.int32))
        runner.interpreter.allocate_tensors()
        runner.shapes = shapes

    def _cores(self) -> AbstractContextManager[None]:
        """Some operators start threads as they first run, which inherit the caller's cores."""
        return confined_to(self._cpus) if self._threads > 1 else nullcontext()

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        stop_if_cancelled()
        with self._runners.borrow() as runner, runner.in_use, self._cores():
            results = self._invoke(runner, feeds)
        stop_if_cancelled()
        return results

    def _invoke(self, runner: _Runner, feeds: Mapping[str, Array]) -> list[Array]:
        check_feeds(self.inputs, feeds)
        shapes = [feeds[port.name].shape for port in self.inputs]
        _errno_place()[0] = 0
        try:
            if not runner.interpreter:
                self._renew(runner)
            if runner.shapes != shapes:
                self._resize(runner, shapes)
                sizes = zip(map(math.prod, shapes), map(math.prod, self._first_shapes), strict=True)
                runner.has_grown |= any(size > first for size, first in sizes)
            for each in self._inputs:
                runner.interpreter.set_tensor(each.place, each.stored(feeds[each.port.name]))
            runner.interpreter.invoke()
            return [each.real(runner.interpreter.get_tensor(each.place)) for each in self._outputs]
        except (ValueError, RuntimeError, MemoryError) as error:
            # An interpreter that has failed may go on failing for inputs that are sound.
            runner.interpreter = None
            raise InvalidArgumentError(f"the model refuses this input: {_reason(error)}") from None

    def measure(self, feeds: Mapping[str, Array]) -> int:
        """Uses a new interpreter, since one that has run already holds its working memory."""
        with self._runners.borrow() as runner, runner.in_use, self._cores():
            self._renew(runner)
            size = peak_of_run(lambda: self._invoke(runner, feeds))
            if runner.has_grown:
                self._renew(runner)
        return size

    def release_memory(self, feeds: Mapping[str, Array]) -> None:
        """An interpreter keeps the memory of its largest run, so a new one takes its place."""
        for runner in self._all_runners:
            if runner.has_grown and runner.in_use.acquire(blocking=False):
                try:
                    with self._cores():
                        self._renew(runner)
                finally:
                    runner.in_use.release()


def _named_details(interpreter: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A signature has the names that the model's author chose. The tensors' are a converter's."""
    sides = interpreter.get_input_details(), interpreter.get_output_details()
    names: list[dict[int, str]] = [{}, {}]
    for key in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(key)
        if runner._subgraph_index == 0:
            signed = runner.get_input_details(), runner.get_output_details()
            names = [{detail["index"]: name for name, detail in side.items()} for side in signed]
    inputs, outputs = (
        {known.get(detail["index"], detail["name"]): detail for detail in side}
        for known, side in zip(names, sides, strict=True)
    )
    return inputs, outputs


def _tensor(name: str, detail: Mapping[str, Any], wanted: tuple[int, ...] | None) -> _Tensor:
    dtype, shape = np.dtype(detail["dtype"]), tuple(map(int, detail["shape_signature"]))
    if dtype.name not in NUMPY_DTYPES:
        raise InvalidArgumentError(f"{name} holds {dtype.name}, which is not supported")
    if wanted is not None and not fits(wanted, shape):
        raise InvalidArgumentError(
            f"shapes: {name} = {list(wanted)}, but the model takes {list(shape)}"
        )
    shape = wanted or shape
    if len(detail["quantization_parameters"]["scales"]) > 1:
        raise InvalidArgumentError(f"{name} has a scale for each channel, which is not supported")
    scale, zero_point = detail["quantization"]
    if not scale or dtype.kind not in "iu":
        return _Tensor(ModelPort(name, dtype.name, shape), detail["index"], dtype, 0, 0)
    limits = np.iinfo(dtype)
    span = (limits.min - zero_point) * scale, (limits.max - zero_point) * scale
    port = ModelPort(name, "float32", shape, span)
    return _Tensor(port, detail["index"], dtype, scale, zero_point)


def _reason(error: Exception) -> str:
    """Raises MemoryError if that is the reason, which only C's `errno` tells."""
    if isinstance(error, MemoryError) or _errno_place()[0] == errno.ENOMEM:
        raise MemoryError("LiteRT has no memory for the model's tensors") from None
    return _SOURCE.sub("", " ".join(str(error).split()))[:_MAX_REASON] or "a check of it failed"


@functools.cache
def _null_stream() -> int | None:
    fopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
    stream: int | None = fopen(("fopen", ctypes.CDLL(None)))(os.devnull.encode(), b"we")
    return stream


@contextmanager
def _quiet() -> Iterator[None]:
    """LiteRT announces XNNPACK on C's `stderr`. Python's log does not use that stream."""
    stream = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stderr")
    with _quiet_lock:
        before = stream.value
        stream.value = _null_stream() or before
        try:
            yield
        finally:
            stream.value = before
