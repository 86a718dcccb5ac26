"""What steps keep from frame to frame, and how a run gets at it."""

import gc
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np

from lodserve_proto.tensor import Tensor

Outputs: TypeAlias = Mapping[str, Tensor]


@dataclass(slots=True)
class StepState:
    """What one step keeps for one stream or session. It outlives a reload of the pipeline."""

    value: Any = None
    version: str = ""  # The pipeline's version for the frame that the step is given.
    missed: int = 0  # How many frames were dropped or failed since the step's last one.


class Turn(Protocol):
    """A frame's access to the state of its stream or session."""

    def is_due(self) -> bool:
        """Whether every earlier frame is done with the state."""

    def apply(
        self, key: Hashable, step: Callable[[StepState], Outputs], *, is_last: bool
    ) -> Outputs:
        """Runs a step on its state, once for each frame. Run again, it gives the same outputs."""


def size_of(value: object, most: int) -> int:
    """The bytes of an object and of all that it refers to, counted until they pass `most`."""
    size, seen, pending = 0, set[int](), [value]
    while pending and size <= most:
        each = pending.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        size += sys.getsizeof(each, 0)
        if isinstance(each, np.ndarray):
            pending.append(each.base)  # A view keeps its whole base, which may be a request.
            if each.dtype == object:
                pending += each.flat
        elif isinstance(each, dict):
            pending += [*each, *each.values()]  # The collector does not visit keys that are text.
        else:
            pending += gc.get_referents(each)
    return size
