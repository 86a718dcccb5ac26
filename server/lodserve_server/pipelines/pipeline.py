"""A loaded pipeline: a target like any operator, whose work is a Python callable."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any, cast

from lodserve_kernels._native import stop_if_cancelled
from lodserve_kernels.limits import IN_PROCESS, Limits
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Signature
from lodserve_proto.attributes import Attribute
from lodserve_proto.errors import InternalError, InvalidArgumentError, LodserveError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.context import StepTime
from lodserve_server.pipelines.findings import Findings
from lodserve_server.pipelines.memory import Footprint
from lodserve_server.pipelines.per_image import PerImage, joined
from lodserve_server.pipelines.state import Outputs, Turn
from lodserve_server.pipelines.step import Run, StatefulStep, Step, is_ctrl_c, keeps_state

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
    per_image: PerImage | None = None
    # These replace the steps of the same names, unless an observer wants every step's outputs.
    fused: dict[str, Step] = field(default_factory=dict)
    version: str = field(init=False, default="")  # Its PipelineFolder sets this digest.
    # Each stateful step's kind, and its number among that kind. A renamed step keeps its state.
    state_keys: dict[str, Hashable] = field(init=False)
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
        stateful = {name: type(step) for name, step in self.steps.items() if keeps_state(step)}
        kinds = list(stateful.values())
        self.state_keys = {
            name: (kind, kinds[:n].count(kind)) for n, (name, kind) in enumerate(stateful.items())
        }

    def plan(
        self, inputs: Tensors, attrs: dict[str, Attribute], limits: Limits = IN_PROCESS
    ) -> Plan:
        limits.check_inputs(self.signature, inputs)
        call = PipelineCall(self, self.signature.check(inputs, attrs))
        return Plan({}, call, (), lambda: call.outputs)

    def run(self, run: Run, observe: Observer | None = None) -> dict[str, Tensor]:
        """Runs every step on the calling thread. A run that pauses gives no outputs yet."""
        for call in run.calls:
            call.step_seconds, call.step_times = run.step_seconds, run.step_times
        run.has_all_cores = self.latency and bool(run.calls)
        steps: Iterable[tuple[str, Step]] = self.steps.items()
        if run.paused is None:
            values: dict[str, Any] = {name: run.arguments[name] for name in self.signature.inputs}
        else:
            values, run.paused = run.paused, None
            steps = islice(steps, len(run.step_seconds), None)
        if self.per_image:
            return self._run_per_image(self.per_image, values, run, observe)
        self._run_steps(steps, values, run, observe)
        return self._results(values) if run.paused is None else {}

    def _run_per_image(
        self, each: PerImage, values: dict[str, Any], run: Run, observe: Observer | None
    ) -> dict[str, Tensor]:
        decoder, *steps = self.steps.items()
        self._run_steps([decoder], values, run, observe)
        results, held, size = [], run.memory.held, 0
        for image in each.split(values):
            self._run_steps(steps, own := values | image, run, observe)
            results.append(self._results(own))
            each.check_size(size := size + sum(map(_bytes_of, results[-1].values())))
            run.memory.resize(held + 2 * size, "joining the images' results")
        return {name: joined(name, [result[name] for result in results]) for name in self.results}

    def _run_steps(
        self,
        steps: Iterable[tuple[str, Step]],
        values: dict[str, Any],
        run: Run,
        observe: Observer | None,
    ) -> None:
        sizes: dict[str, int] = {}  # The gate counts the inputs, and what a pause has kept.
        held = run.memory.held
        for name, step in steps:
            step = step if observe else self.fused.get(name, step)
            stop_if_cancelled()
            turn = run.turn if name in self.state_keys else None
            if turn and not turn.is_due():
                run.paused = values
                return
            run.step_times.append(time := StepTime(name, perf_counter()))
            try:
                inputs = {slot: _look_up(values, read) for slot, read in step.reads.items()}
                outputs = self._advance(name, turn, inputs, run) if turn else step.run(inputs, run)
            except LodserveError as error:
                error.within(f"step {name}")
                raise
            except MemoryError:
                raise
            except BaseException as error:  # Such as SystemExit, or a Rust library's panic.
                if is_ctrl_c(error):
                    raise
                raise InternalError(f"step {name} failed; the server's log says why") from error
            time.ended = perf_counter()
            run.step_seconds[name] = run.step_seconds.get(name, 0) + time.ended - time.started
            if observe:
                observe(name, outputs)
            for slot in outputs:
                values[key := f"{name}.{slot}"] = outputs[slot]
                size = sizes[key] = _bytes_of(outputs[slot])
                held += size
            del inputs, outputs
            for key in self._dead_after[name]:
                values.pop(key, None)
                held -= sizes.pop(key, 0)
            run.memory.resize(held, f"step {name}: keeping its outputs")

    def _results(self, values: Mapping[str, Any]) -> dict[str, Tensor]:
        slots = self.signature.outputs
        return {n: slots[n].as_output(_look_up(values, key)) for n, key in self.results.items()}

    def paused_bytes(self, run: Run) -> int:
        """The size of the steps' outputs that a paused run keeps."""
        kept, inputs = run.paused or {}, self.signature.inputs
        return sum(_bytes_of(value) for key, value in kept.items() if key not in inputs)

    def _advance(self, name: str, turn: Turn, inputs: Tensors, run: Run) -> Outputs:
        step = cast(StatefulStep, self.steps[name])
        return turn.apply(
            self.state_keys[name],
            lambda state: step.advance(state, inputs, run),
            is_last=name == next(reversed(self.state_keys)),
        )


@dataclass(eq=False)
class PipelineCall:
    """A checked request. The server gives it to the scheduler; calling it runs it alone."""

    pipeline: Pipeline
    arguments: dict[str, Any]
    outputs: dict[str, Tensor] = field(default_factory=dict)
    turn: Turn | None = None
    step_seconds: dict[str, float] = field(default_factory=dict)

    def __call__(self) -> None:
        run = Run(self.arguments, step_seconds=self.step_seconds, turn=self.turn)
        self.outputs = self.pipeline.run(run)


def _bytes_of(value: Tensor | list[Tensor]) -> int:
    return sum(each.data.nbytes for each in value) if isinstance(value, list) else value.data.nbytes


def _look_up(values: Mapping[str, Any], read: str | list[str]) -> Any:
    if isinstance(read, list):
        return [_look_up(values, key) for key in read]
    if read not in values:
        raise InvalidArgumentError(f"this call does not give {read}")
    return values[read]
