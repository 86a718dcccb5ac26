"""A step that is an ONNX model."""

from lodserve_kernels.signature import ANY_RANK, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_proto.wording import unknown_name
from lodserve_server.pipelines.feeders import RowFeeder, SequenceFeeder
from lodserve_server.pipelines.metered_model import MeteredModel
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.step import Run, single
from lodserve_server.pipelines.table import Table
from lodserve_server.runtimes.onnx_runtime import OnnxModel
from lodserve_server.runtimes.onnx_session import bytes_to_open

_KEYS = ["model", "input", "inputs", "max_batch", "sequence_axis", "mask", "min_length"]


class ModelStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        table.allow(_KEYS)
        resources = scope.resources
        cpus = resources.fast_cpus if scope.latency else ()
        path = scope.file(table.require("model", str))
        scope.memory.take(bytes_to_open(path), f"loading {path.name}")
        model = MeteredModel(OnnxModel(path, cpus, pin=resources.pin))
        self._ports = {port.name: port for port in model.inputs}
        self._mask = table.find("mask", str)
        min_length = table.integer("min_length", 1, least=1)
        self._axis = table.integer("sequence_axis", 0, least=0)
        if not self._axis and (self._mask or "min_length" in table.values):
            raise InvalidArgumentError("mask and min_length need a sequence_axis")
        self.reads = self._connect_inputs(table, scope)
        self.outputs = [Slot(port.name, "", (port.dtype,)) for port in model.outputs]
        if not self.outputs:
            raise InvalidArgumentError("none of the model's outputs is a tensor")

        first = self._ports[next(iter(self.reads))]
        fixed_batch = max(first.shape[0], 0) if first.shape else 0
        max_batch = fixed_batch or table.integer("max_batch", 32, least=1)
        common = model, self._ports, fixed_batch, max_batch, resources.limits
        self._feeder = (
            SequenceFeeder(*common, self._axis, self._mask, min_length)
            if self._axis
            else RowFeeder(*common)
        )
        self._slots = {
            name: Slot(name, "", (self._ports[name].dtype,), ANY_RANK) for name in self.reads
        }

    def _connect_inputs(self, table: Table, scope: Scope) -> dict[str, str]:
        """Returns the key of the value that feeds each of the model's inputs, except the mask."""
        wanted = [name for name in self._ports if name != self._mask]
        given = table.find("inputs", dict) or {}
        if "input" in table.values and wanted:
            given = {wanted[0]: table.values["input"], **given}
        for name in [*given, *filter(None, [self._mask])]:
            if name not in self._ports:
                raise InvalidArgumentError(unknown_name("model input", name, self._ports))
        if missing := [name for name in wanted if name not in given]:
            raise InvalidArgumentError(f"the model also needs the inputs {', '.join(missing)}")
        if not wanted:
            raise InvalidArgumentError("the model has no inputs")
        for port in self._ports.values():
            if self._axis and self._axis >= len(port.shape):
                raise InvalidArgumentError(f"{port.name} has no axis {self._axis} for sequences")
        return {name: scope.key(given[name], name) for name in wanted}

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        tensors = {name: single(inputs, name) for name in inputs}
        tensors = {
            name: single({name: self._slots[name].check(t)}, name) for name, t in tensors.items()
        }
        results = self._feeder.run(tensors, run)
        return {slot.name: result for slot, result in zip(self.outputs, results, strict=True)}
