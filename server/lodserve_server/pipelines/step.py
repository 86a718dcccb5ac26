"""What every kind of step has in common."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from lodserve_kernels.signature import Slot
from lodserve_proto.attributes import Attribute
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.context import CallContext, StepTime
from lodserve_server.pipelines.memory import Reservation
from lodserve_server.pipelines.state import Outputs, StepState, Turn


@dataclass
class Run:
    """One pass through a pipeline."""

    arguments: dict[str, Any]  # Checked inputs and attributes, by name.
    # The calls that it serves: several for a batch, and none for a dry run.
    calls: Sequence[CallContext] = ()
    memory: Reservation = field(default_factory=Reservation)
    # By key, the attributes that tell an operator the format of frames which were not converted.
    frame_attrs: dict[str, dict[str, Attribute]] = field(default_factory=dict, kw_only=True)
    # While a step cannot check for cancellation itself, another thread may call this to stop it.
    interrupt: Callable[[], None] | None = None
    step_seconds: dict[str, float] = field(default_factory=dict)
    step_times: list[StepTime] = field(default_factory=list, kw_only=True)
    # Without a turn, each stateful step gets an empty state that is then thrown away.
    turn: Turn | None = None
    # The values of a run that came to a stateful step before its turn. Running it again resumes it.
    paused: dict[str, Any] | None = None
    # A served `latency` call has all the cores. The run of a part that it spreads has only one.
    has_all_cores: bool = field(default=False, kw_only=True)
    is_part: bool = field(default=False, kw_only=True)

    def stop(self) -> None:
        """Interrupts the step that is running, if it allows that. Any thread may call it."""
        if interrupt := self.interrupt:
            interrupt()


class Step(Protocol):
    """Built from its table and the scope. Several workers may run it at once."""

    @property
    def reads(self) -> Mapping[str, str | list[str]]:
        """The key of each of its inputs."""

    @property
    def outputs(self) -> list[Slot]: ...

    def run(self, inputs: Tensors, run: Run) -> Mapping[str, Tensor | list[Tensor]]: ...


@runtime_checkable
class StatefulStep(Protocol):
    """A step that may keep state. One worker at a time advances a state, frame by frame."""

    keeps_state: bool

    def advance(self, state: StepState, inputs: Tensors, run: Run) -> Outputs: ...


def keeps_state(step: Step) -> bool:
    return isinstance(step, StatefulStep) and step.keeps_state


class Trace(NamedTuple):
    """What the first pass of a dry run saw."""

    run: Run
    steps: Mapping[str, Step]
    values: Mapping[str, Any]  # Every input and every step's outputs, by key.


@runtime_checkable
class ExaminingStep(Protocol):
    """A step that has guesses to test at load. It reports to its scope's findings."""

    def examine(self, name: str, trace: Trace) -> None: ...


def is_ctrl_c(error: BaseException) -> bool:
    """Signals reach only the main thread: on any other, a step raised this itself."""
    on_main_thread = threading.get_ident() == threading.main_thread().ident
    return on_main_thread and isinstance(error, KeyboardInterrupt)


def single(inputs: Tensors, name: str) -> Tensor:
    """An input that is not a list."""
    value = inputs[name]
    if isinstance(value, Tensor):
        return value
    raise InvalidArgumentError(f"{name} is a list of images; pass it through prepare_image first")
