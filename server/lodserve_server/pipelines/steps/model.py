"""A step that is a model."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress

from lodserve_kernels.signature import ANY_RANK, Slot
from lodserve_proto.dtypes import NUMPY_DTYPES
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.pipelines.feeders import Feeder, RowFeeder
from lodserve_server.pipelines.memory import NoRoomError
from lodserve_server.pipelines.metered_model import MeteredModel
from lodserve_server.pipelines.model_options import RUNTIME_KEYS, read_options
from lodserve_server.pipelines.probes.common import Verdict
from lodserve_server.pipelines.probes.rows import RowProbe
from lodserve_server.pipelines.probes.sequences import SequenceProbe
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.sequence_feeder import Padding, SequenceFeeder
from lodserve_server.pipelines.step import Run, Trace, single
from lodserve_server.pipelines.table import Table, inside
from lodserve_server.runtimes.model import Model
from lodserve_server.runtimes.opening import open_model, runtime_for
from lodserve_server.runtimes.registry import BUILT_IN

# Each of these keys names an input of the model that the step fills in itself.
_MADE_INPUTS = ["mask", "positions", "lengths"]
_SEQUENCE_KEYS = [*_MADE_INPUTS, "mask_values", "min_length", "pad_value"]
_KEYS = ["model", "input", "inputs", "max_batch", "split", "sequence_outputs", "sequence_axis"]
_LARGEST_COPY_BYTES = 192 << 20  # This is the peak of its load, about three times its weights.


class ModelStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        table.allow(_KEYS + RUNTIME_KEYS + _SEQUENCE_KEYS)
        cores = max(len(scope.resources.fast_cpus), 1) if scope.latency else 1
        opened = _open(table, scope, cores, 1 if scope.latency else scope.resources.workers)
        model = MeteredModel(opened, _copy_for_parts(table, scope, cores), cores)
        self.metadata = opened.metadata
        self._findings = scope.findings
        self._verdict = Verdict()
        self._remarks = Verdict(list(opened.notes), list(opened.warnings))
        self._ports = {port.name: port for port in model.inputs}
        axis = table.integer("sequence_axis", 0, least=0)
        if not axis and (given := [key for key in _SEQUENCE_KEYS if key in table.values]):
            raise InvalidArgumentError(f"{given[0]} needs a sequence_axis")
        self._split = table.find("split", bool)
        if axis and self._split is not None:
            raise InvalidArgumentError("split is for rows, so it cannot go with a sequence_axis")
        self.reads = self._connect_inputs(table, scope)
        self.outputs = [Slot(port.name, "", (port.dtype,)) for port in model.outputs]
        if not self.outputs:
            raise InvalidArgumentError("none of the model's outputs is a tensor")
        self._listed = _listed_outputs(table, [slot.name for slot in self.outputs])

        name, key = next(iter(self.reads.items()))
        shape = self._ports[name].shape
        fixed_batch = max(shape[0], 0) if shape else 0
        max_batch = fixed_batch or table.integer("max_batch", 32, least=1)
        common = model, self._ports, fixed_batch, max_batch, scope.resources.limits
        self._longest = scope.tokens[key].max_length if key in scope.tokens else None
        self._feeder: Feeder = RowFeeder(*common)
        if axis:
            if axis >= len(shape):
                raise InvalidArgumentError(f"{name} has no axis {axis} for sequences")
            padding = self._read_padding(table, scope)
            self._feeder = SequenceFeeder(*common, axis, max(shape[axis], 0), padding)
        self._is_probed = False
        self._slots = {
            name: Slot(name, "", (self._ports[name].dtype,), ANY_RANK) for name in self.reads
        }

    @property
    def feeder(self) -> Feeder:
        return self._feeder

    def _connect_inputs(self, table: Table, scope: Scope) -> dict[str, str]:
        """Returns the key of the value that feeds each input which the step does not fill in."""
        made = [name for key in _MADE_INPUTS if (name := table.find(key, str))]
        wanted = [name for name in self._ports if name not in made]
        given = table.find("inputs", dict) or {}
        for name, value in given.items():
            if isinstance(value, dict) and any(port.startswith(f"{name}.") for port in wanted):
                raise InvalidArgumentError(
                    f'inputs: put a name with a dot in quotes, as "{name}.{next(iter(value), "")}"'
                )
        if "input" in table.values and wanted:
            name = next((name for name in wanted if name not in given), wanted[0])
            given = {name: table.values["input"], **given}
        for name in [*given, *made]:
            if name not in self._ports:
                raise InvalidArgumentError(unknown_name("model input", name, self._ports))
        if missing := [name for name in wanted if name not in given]:
            raise InvalidArgumentError(f"the model also needs the inputs {', '.join(missing)}")
        if not wanted:
            raise InvalidArgumentError("the model has no inputs")
        keys = {name: scope.key(given[name], name) for name in wanted}
        # The first input counts the items, so constants go last.
        return dict(sorted(keys.items(), key=lambda item: item[1] in scope.constants))

    def _read_padding(self, table: Table, scope: Scope) -> Padding:
        tokens = {
            name: scope.tokens[key] for name, key in self.reads.items() if key in scope.tokens
        }
        values: dict[str, float] = {name: each.pad_id for name, each in tokens.items()}
        if (value := table.find("pad_value", float)) is not None:
            first = next(iter(self.reads))
            self._check_fits("pad_value", [table.values["pad_value"]], first)
            values[first] = value
        mask, positions, lengths = (table.find(key, str) for key in _MADE_INPUTS)
        mask_values = table.get("mask_values", [1, 0])
        if len(mask_values) != 2 or not all(type(each) in (int, float) for each in mask_values):
            raise InvalidArgumentError(
                f"mask_values = {shown(mask_values)}, but must be two numbers: "
                "for a real position, and for padding"
            )
        if "mask_values" in table.values:
            self._check_fits("mask_values", mask_values, table.require("mask", str))
        on_left = any(each.pads_left for each in tokens.values())
        min_length = table.integer("min_length", 1, least=1)
        real, padding = mask_values
        return Padding(values, on_left, min_length, mask, (real, padding), positions, lengths)

    def _check_fits(self, key: str, values: Sequence[float], name: str) -> None:
        if (dtype := self._ports[name].dtype) != "bool":
            with inside(name):
                Slot(key, "", (dtype,)).check(Tensor(values))

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        tensors = {name: single(inputs, name) for name in inputs}
        for name, tensor in tensors.items():
            if (dtype := self._ports[name].dtype) in NUMPY_DTYPES and tensor.data.dtype != dtype:
                run.memory.take(
                    tensor.data.size * NUMPY_DTYPES[dtype].itemsize, f"converting {name}"
                )
        tensors = {
            name: single({name: self._slots[name].check(t)}, name) for name, t in tensors.items()
        }
        if not self._is_probed:
            self._probe(tensors, run)
        results = self._feeder.run(tensors, run)
        return {slot.name: result for slot, result in zip(self.outputs, results, strict=True)}

    def _probe(self, tensors: dict[str, Tensor], run: Run) -> None:
        """The first run is the dry run's. Later steps of it already need the right layout."""
        if isinstance(self._feeder, SequenceFeeder):
            sequences = SequenceProbe(self._feeder, tensors, run)
            sequences.settle(self._listed, self._longest)
            self._verdict = sequences.verdict
        elif isinstance(self._feeder, RowFeeder):
            rows = RowProbe(self._feeder, tensors, run)
            self._feeder, self._verdict = rows.choose(self._split, self._listed), rows.verdict
        self._feeder.mixes_items = self._verdict.mixes_items
        self._is_probed = True
        self.outputs = [
            dataclasses.replace(slot, shape=self._feeder.output_shape(index) or None)
            for index, slot in enumerate(self.outputs)
        ]

    def examine(self, name: str, trace: Trace) -> None:
        for verdict in (self._remarks, self._verdict):
            for note in verdict.notes:
                self._findings.note(f"step {name}: {note}")
            for warning in verdict.warnings:
                self._findings.warn(f"step {name}: {warning}")
            for problem in verdict.broken_rules:
                self._findings.broken_rule(f"step {name}: {problem}")


def _open(
    table: Table, scope: Scope, threads: int, concurrency: int, most_bytes: float = math.inf
) -> Model:
    resources, path = scope.resources, scope.file(table.require("model", str))

    def reserve(size: int) -> None:
        if size > most_bytes:
            raise NoRoomError(f"{path.name} is too large")
        scope.memory.take(size, f"loading {path.name}")

    return open_model(
        path,
        read_options(table, threads, concurrency),
        table.find("runtime", str),
        cpus=resources.fast_cpus if resources.pin else (),
        reserve=reserve,
    )


def _copy_for_parts(table: Table, scope: Scope, cores: int) -> Model | None:
    """A small model gains more from a run on each core than from all the cores in one run.

    Runtimes fix their threads at load, so that takes a second copy. A provider or a plug-in may
    stand for an accelerator, which needs none and may allow none.
    """
    if cores == 1 or "providers" in table.values:
        return None
    runtime = table.find("runtime", str) or runtime_for(scope.file(table.require("model", str)))
    if runtime in BUILT_IN:
        with suppress(NoRoomError):
            return _open(table, scope, 1, cores, min(_LARGEST_COPY_BYTES, scope.memory.spare))
    return None


def _listed_outputs(table: Table, names: list[str]) -> list[int] | None:
    listed = table.find("sequence_outputs", list)
    if listed is None:
        return None
    if listed and "split" in table.values:
        raise InvalidArgumentError("give split or sequence_outputs, not both")
    for name in listed:
        if name not in names:
            raise InvalidArgumentError(unknown_name("model output", name, names))
    return [names.index(name) for name in listed]
