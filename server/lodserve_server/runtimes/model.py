"""What a pipeline needs of a model, whichever runtime runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from lodserve_proto.dtypes import Array


@dataclass(frozen=True)
class ModelPort:
    """An input or an output of a model. A dimension that may vary is -1."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Interruptible(Protocol):
    """A model sets `interrupt` while it runs, and another thread may call that to stop it."""

    interrupt: Callable[[], None] | None


class Model(Protocol):
    """A loaded model. Several workers may run it at once."""

    @property
    def inputs(self) -> Sequence[ModelPort]: ...

    @property
    def outputs(self) -> Sequence[ModelPort]: ...

    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        """Returns an array for each of `outputs`."""

    def measure(self, feeds: Mapping[str, Array]) -> int:
        """Runs on `feeds`, and returns the bytes of working memory that it took."""

    def release_memory(self, feeds: Mapping[str, Array]) -> None:
        """Frees what the run on `feeds` left behind, once its results have been copied."""
