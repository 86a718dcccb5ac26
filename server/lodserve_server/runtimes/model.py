"""What a pipeline needs of a model, whichever runtime runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar, Protocol

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.arena import peak_of_run

# Parsing, converting and packing each leave a copy of the weights for a while.
_COPIES_AT_LOAD = 3


@dataclass(frozen=True)
class ModelPort:
    """An input or an output of a model. A dimension that may vary is -1."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    # A quantised port stands for the real values in this range, and saturates outside it.
    value_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class ModelOptions:
    """What the server and the pipeline's file ask of a runtime."""

    threads: int = 1  # For one run, counting the thread that calls it.
    concurrency: int = 1  # The most runs that the server starts at once.
    precision: str = "float32"
    # The fields below are the step's keys of the same names. They are empty unless it gives them.
    providers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()


class Interruptible(Protocol):
    """A model sets `interrupt` while it runs, and another thread may call that to stop it."""

    interrupt: Callable[[], None] | None


class Model(ABC):
    """A subclass is a runtime, and an instance is a model that it has loaded.

    Several workers may run one instance at once. Once loaded, it must not read its files again.
    """

    suffixes: ClassVar[tuple[str, ...]]  # Of the files that it reads, in lower case.
    precisions: ClassVar[tuple[str, ...]] = ("float32",)
    # The step's keys among `providers`, `shapes` and `outputs` that it obeys. Others are refused.
    keys: ClassVar[tuple[str, ...]] = ()

    inputs: Sequence[ModelPort]
    outputs: Sequence[ModelPort]
    notes: Sequence[str] = ()  # `check` shows these. The log and `status` also show the warnings.
    warnings: Sequence[str] = ()
    metadata: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def __init__(self, path: Path, options: ModelOptions) -> None:
        """Loads the model. Threads that start here inherit the cores of the core plan."""

    @abstractmethod
    def run(self, feeds: Mapping[str, Array], run: Interruptible) -> list[Array]:
        """Returns an array for each of `outputs`, which no later run may change."""

    @classmethod
    def weight_files(cls, path: Path) -> list[Path]:
        """The other files that belong to the model. Each path starts with `path.parent`."""
        return []

    @classmethod
    def bytes_to_open(cls, path: Path, options: ModelOptions) -> int:
        """The most memory that loading takes."""
        files = [file for file in (path, *cls.weight_files(path)) if file.is_file()]
        return _COPIES_AT_LOAD * sum(file.stat().st_size for file in files)

    def measure(self, feeds: Mapping[str, Array]) -> int:
        """Runs on `feeds`, and returns the bytes of working memory that it took."""
        return peak_of_run(lambda: self.run(feeds, Uninterrupted()))

    def release_memory(self, feeds: Mapping[str, Array]) -> None:  # noqa: B027
        """Frees what the run on `feeds` left behind, once its results have been copied."""


class Uninterrupted:
    """For a run that nobody will stop."""

    interrupt: Callable[[], None] | None = None


def unusable(path: Path, reason: str | None) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path.name} is not a usable model: {reason}")
