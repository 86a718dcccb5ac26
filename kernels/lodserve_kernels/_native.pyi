from collections.abc import Callable, Sequence

from lodserve_kernels.plan import Plan
from lodserve_proto.dtypes import Array
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor

def call_key(
    inputs: object, limits: str, attrs: bytes, steering: set[str], arrays: list[Array], /
) -> tuple[object, ...] | None:
    """The plan cache's key. Also appends the inputs' arrays to `arrays`.

    The key is None if the inputs need converting or `attrs` is empty. It is `()` if a LoD level, or
    an input whose name is in `steering`, is too large to keep.
    """

def pack_attrs(attrs: object, /) -> bytes:
    """Bytes that only equal attributes share. They are empty if the attributes need converting."""

def run_kernel(
    plan: Plan, gaps: tuple[tuple[int, int], ...], arrays: Sequence[Array], /
) -> dict[str, Tensor]:
    """Allocates the plan's outputs, calls its kernel and returns its results.

    Each gap is the index of an argument, and of the array that takes its place.
    """

def tensor_of(data: Array, lod: Lod, /) -> Tensor:
    """Does what `trusted_tensor` does, in less time."""

def supported_isas() -> list[str]: ...
def open_library(path: str) -> None: ...
def call_kernel(name: str, args: tuple[object, ...]) -> None: ...
def run_parts(count: int, work: Callable[[int], object]) -> None: ...
def stop_if_cancelled() -> None: ...
def pick_fields(message: bytes, numbers: int, most: int, /) -> bytes | None: ...

class FieldCounter:
    def __init__(
        self, rows: Sequence[tuple[int, int, int, int, int, bool, bool]], limits: Sequence[int], /
    ) -> None: ...
    def count(self, message: bytes, /) -> int: ...

class Job:
    queue_seconds: float
    compute_seconds: float
    def __init__(
        self,
        work: str | Callable[..., object],
        args: tuple[object, ...],
        timeout: float | None,
        target: str,
    ) -> None: ...
    def raise_if_failed(self) -> None: ...

class WorkerStatus:
    name: str
    cpu: int
    core_class: int
    thread_id: int
    pinned: bool
    pin_error: str
    affinity: list[int]
    jobs: int
    busy_seconds: float
    current_task_seconds: float
    current_target: str

class Pool:
    def __init__(self, cores: Sequence[tuple[int, int]], pin: bool) -> None: ...
    def replan(self, cores: Sequence[tuple[int, int]]) -> bool: ...
    def size(self) -> int: ...
    def submit(self, job: Job) -> None: ...
    def cancel(self, job: Job) -> None: ...
    def collect(self) -> Job | None: ...
    def close(self) -> None: ...
    def finished_fd(self) -> int: ...
    def queue_depth(self) -> int: ...
    def workers(self) -> list[WorkerStatus]: ...

class BlankBytes:
    bytes: bytes
    def __init__(self, size: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Histogram:
    @property
    def counts(self) -> list[int]: ...
    @property
    def sum(self) -> float: ...
    def __init__(self, upper_bounds: Sequence[float]) -> None: ...
    def observe(self, value: float, /) -> None: ...
