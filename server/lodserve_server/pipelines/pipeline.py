"""A loaded pipeline: a target like any operator, whose work is a Python callable."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from lodserve_kernels._native import stop_if_cancelled
from lodserve_kernels.limits import IN_PROCESS, Limits
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Signature
from lodserve_proto.attributes import Attribute
from lodserve_proto.errors import InternalError, InvalidArgumentError, LodserveError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.pipelines.findings import Findings
from lodserve_server.pipelines.memory import Footprint
from lodserve_server.pipelines.step import Run, Step, is_ctrl_c

Observer = Callable[[str, Mapping[str, Tensor | list[Tensor]]], None]


@dataclass(frozen=True)
class Batching:
    max_size: int
    max_wait_seconds: float
    # The defaults of attributes that choose an axis. Another axis may be the one along the batch.
    axes: Mapping[str, Attribute | None]

    def allows(self, arguments: Mapping[str, Any]) -> bool:
        return all(arguments[name] == default for name, default in self.axes.items())


@dataclass(eq=False)
class Pipeline:
    signature: Signature
    steps: dict[str, Step]
    results: dict[str, str]  # The key of each output.
    latency: bool
    batching: Batching | None
    findings: Findings
    footprint: Footprint = field(default_factory=Footprint)
    version: str = field(init=False, default="")  # Its PipelineFolder sets this digest.
    _dead_after: dict[str, list[str]] = field(init=False)

    def __post_init__(self) -> None:
        last_use: dict[str, str] = {}
        for name, step in self.steps.items():
            last_use |= {f"{name}.{slot.name}": name for slot in step.outputs}
            for read in step.reads.values():
                last_use |= dict.fromkeys(read if isinstance(read, list) else [read], name)
        for key in self.results.values():
            last_use.pop(key, None)
        self._dead_after = {n: [k for k in last_use if last_use[k] == n] for n in self.steps}

    def plan(
        self, inputs: Tensors, attrs: dict[str, Attribute], limits: Limits = IN_PROCESS
    ) -> Plan:
        limits.check_inputs(self.signature, inputs)
        call = PipelineCall(self, self.signature.check(inputs, attrs))
        return Plan({}, call, (), lambda: call.outputs)

    def run(self, run: Run, observe: Observer | None = None) -> dict[str, Tensor]:
        """Runs every step on the calling thread."""
        values: dict[str, Any] = {name: run.arguments[name] for name in self.signature.inputs}
        sizes: dict[str, int] = {}  # The request's own inputs are counted at the gate.
        held = run.memory.held
        for name, step in self.steps.items():
            stop_if_cancelled()
            started = perf_counter()
            try:
                inputs = {slot: _look_up(values, read) for slot, read in step.reads.items()}
                outputs = step.run(inputs, run)
            except LodserveError as error:
                error.within(f"step {name}")
                raise
            except MemoryError:
                raise
            except BaseException as error:  # Such as SystemExit, or a Rust library's panic.
                if is_ctrl_c(error):
                    raise
                raise InternalError(f"step {name} failed; the server's log says why") from error
            run.step_seconds[name] = perf_counter() - started
            if observe:
                observe(name, outputs)
            for slot in outputs:
                values[key := f"{name}.{slot}"] = outputs[slot]
                sizes[key] = _bytes_of(outputs[slot])
            del inputs, outputs
            for key in self._dead_after[name]:
                values.pop(key, None)
                sizes.pop(key, None)
            run.memory.resize(held + sum(sizes.values()), f"step {name}: keeping its outputs")
        for call in run.calls:
            call.step_seconds = run.step_seconds
        slots = self.signature.outputs
        return {n: slots[n].as_output(_look_up(values, key)) for n, key in self.results.items()}


@dataclass(eq=False)
class PipelineCall:
    """A checked request. The server gives it to the scheduler; calling it runs it alone."""

    pipeline: Pipeline
    arguments: dict[str, Any]
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self) -> None:
        self.outputs = self.pipeline.run(Run(self.arguments))


def _bytes_of(value: Tensor | list[Tensor]) -> int:
    return sum(each.data.nbytes for each in value) if isinstance(value, list) else value.data.nbytes


def _look_up(values: Mapping[str, Any], read: str | list[str]) -> Any:
    if isinstance(read, list):
        return [_look_up(values, key) for key in read]
    if read not in values:
        raise InvalidArgumentError(f"this call does not give {read}")
    return values[read]
