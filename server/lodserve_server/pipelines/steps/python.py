"""A step that is a Python function in the pipeline's folder."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

from lodserve_kernels.signature import Slot
from lodserve_proto.dtypes import NUMERIC, TEXT
from lodserve_proto.errors import InvalidArgumentError, LodserveError, TooLargeError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_proto.wording import shown
from lodserve_server.pipelines.scope import Scope, StepAttrs
from lodserve_server.pipelines.state import StepState
from lodserve_server.pipelines.step import Run, is_ctrl_c
from lodserve_server.pipelines.step_modules import StepModules
from lodserve_server.pipelines.table import Table

_MAX_ERROR_LENGTH = 500

# The steps of one version share the siblings that they import.
_modules: weakref.WeakKeyDictionary[Scope, StepModules] = weakref.WeakKeyDictionary()


class PythonStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        table.allow(["python", "inputs", "attrs", "outputs", "state"])
        self.keeps_state = table.get("state", False)
        file, _, function = table.require("python", str).rpartition(":")
        if not file:
            raise InvalidArgumentError('python must name a file and a function, as "steps.py:tidy"')
        inputs = table.require("inputs", dict)
        self.reads = {name: scope.key(value, name) for name, value in inputs.items()}
        self._attrs = StepAttrs(table.get("attrs", {}), scope)
        self._names = table.get("outputs", ["Out"])
        if not self._names or not all(isinstance(name, str) for name in self._names):
            raise InvalidArgumentError(f"outputs = {shown(self._names)}, but must list names")
        self.outputs = [Slot(name, "", NUMERIC + TEXT) for name in self._names]
        if scope not in _modules:
            _modules[scope] = StepModules(scope.folder)
        self._modules = _modules[scope]  # They stay loaded for as long as a step holds them.
        module = _run_file(self._modules, scope.file(file), file)
        for name in self._modules.hidden_siblings():
            scope.findings.warn(
                f"`import {name}` gives the installed module, not the folder's own; rename that, "
                f"or write `from . import {name}`"
            )
        self._function = getattr(module, function, None)
        if not callable(self._function):
            raise InvalidArgumentError(f"{file} has no function {shown(function)}")
        if inspect.iscoroutinefunction(self._function):
            raise InvalidArgumentError(f"{function} must be a plain function, not an async one")
        given = [*inputs, *table.get("attrs", {})]
        if self.keeps_state:
            if "state" in given:
                raise InvalidArgumentError("with state = true, no input or attr may be named state")
            given.append("state")
        _check_arguments(self._function, function, given)

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        if self.keeps_state:
            return self.advance(StepState(), inputs, run)
        return self._call(inputs, run)

    def advance(self, state: StepState, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        # New code may not understand what the old code has kept.
        if state.value is None or state.value[0] != state.version:
            state.value = state.version, {}
        return self._call({**inputs, "state": state.value[1]}, run)

    def _call(self, inputs: Mapping[str, object], run: Run) -> dict[str, Tensor]:
        assert self._function
        try:
            result = self._function(**inputs, **self._attrs.given(run.arguments))
        except (InvalidArgumentError, TooLargeError) as error:
            # A gRPC status holds only a short text, in UTF-8.
            text = str(error)[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
            kind = TooLargeError if isinstance(error, TooLargeError) else InvalidArgumentError
            raise kind(text) from error
        except LodserveError as error:
            # Any other LodserveError, such as one from a client that the step uses, becomes an
            # internal error. Its code and text would mislead our caller.
            raise RuntimeError(repr(error)) from error
        if result is None:
            raise TypeError(f"it returned None, but must return {', '.join(self._names)}")
        if not isinstance(result, Mapping):
            several = isinstance(result, tuple) and len(self._names) > 1
            results = result if several else [result]
            if len(results) != len(self._names):
                raise TypeError(f"it must return a tuple of {self._names}, but gave {len(results)}")
            result = dict(zip(self._names, results, strict=True))
        if missing := [name for name in self._names if name not in result]:
            raise TypeError(f"it returned {list(result)}, without {', '.join(missing)}")
        try:
            values = {name: result[name] for name in self._names}
            return {name: v if isinstance(v, Tensor) else Tensor(v) for name, v in values.items()}
        except InvalidArgumentError as error:
            # The function is at fault here, so the caller must not get an InvalidArgumentError.
            raise TypeError(f"it must return tensors for {self._names}: {error}") from None


def _check_arguments(function: Callable[..., object], name: str, given: list[str]) -> None:
    if repeated := [key for key in given if given.count(key) > 1]:
        raise InvalidArgumentError(f"{repeated[0]} is in both inputs and attrs")
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # Some compiled functions have no signature to check.
    try:
        signature.bind(**dict.fromkeys(given))
    except TypeError as error:
        raise InvalidArgumentError(
            f"{name}({', '.join(signature.parameters)}) does not fit the step's inputs and attrs "
            f"({', '.join(given)}): {error}"
        ) from None


def _run_file(modules: StepModules, path: Path, file: str) -> ModuleType:
    try:
        return modules.run(path)
    except BaseException as error:
        if is_ctrl_c(error):
            raise
        raise InvalidArgumentError(f"{file} raised {type(error).__name__}: {error}") from error
