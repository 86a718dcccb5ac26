"""Every target that the server can run, by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Plan
from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_kernels.signature import Signature
from lodserve_proto.attributes import Attribute
from lodserve_proto.errors import BrokenPipelineError, NotFoundError
from lodserve_proto.tensor import Tensors
from lodserve_proto.wording import unknown_name
from lodserve_server.about import version
from lodserve_server.calls.pipeline_tasks import PipelineTask
from lodserve_server.calls.tasks import Task
from lodserve_server.pipelines.model_facts import class_names, model_metadata
from lodserve_server.pipelines.pipeline import Pipeline


@dataclass(frozen=True, slots=True)
class Target:
    """Anything that a request can name. The request path treats every kind alike."""

    kind: str
    signature: Signature
    # Checks a request. It allocates nothing large and computes nothing.
    plan: Callable[[Tensors, dict[str, Attribute], Limits], Plan]
    task_type: type[Task]
    version: str  # The digest of a pipeline's files, or the package's version for an operator.
    keeps_state: bool = False
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By output.
    model_metadata: Mapping[str, str] = field(default_factory=dict)


_PACKAGE_VERSION = version()
_OPERATORS = {
    name: Target("operator", operator.signature, operator.plan, Task, _PACKAGE_VERSION)
    for name, operator in BY_ANY_NAME.items()
}


class Catalog:
    """A pipeline wins over an operator of its name, so that a new operator breaks no deployment."""

    def __init__(self) -> None:
        self._pipelines: dict[str, Target | None] = {}  # None for one that has never loaded.
        self._targets: dict[str, Target | None] = dict(_OPERATORS)
        self.hidden: set[str] = set()  # Operators that lost one of their names to a pipeline.

    def find(self, name: str) -> Target:
        target = self._targets.get(name)
        if target is not None:
            return target
        if name in self._targets:
            raise BrokenPipelineError(
                f"the pipeline {name} failed to load; `lodserve status` says why"
            )
        raise NotFoundError(unknown_name("target", name, self._targets))

    def __iter__(self) -> Iterator[Target]:
        by_name = sorted(self._targets.items())
        return (target for name, target in by_name if target and name == target.signature.name)

    def install(self, pipeline: Pipeline) -> None:
        target = Target(
            "pipeline",
            pipeline.signature,
            pipeline.plan,
            PipelineTask,
            pipeline.version,
            bool(pipeline.state_keys),
            class_names(pipeline),
            model_metadata(pipeline),
        )
        self._replace(self._pipelines | {pipeline.signature.name: target})

    def mark_broken(self, name: str) -> None:
        self._replace(self._pipelines | {name: None})

    def remove(self, name: str) -> None:
        self._replace({key: value for key, value in self._pipelines.items() if key != name})

    def _replace(self, pipelines: dict[str, Target | None]) -> None:
        # The metrics thread may be reading the old dicts. Pipelines come first, and win.
        self._pipelines = pipelines
        self._targets = {**pipelines, **_OPERATORS, **pipelines}
        self.hidden = {BY_ANY_NAME[n].signature.name for n in pipelines if n in BY_ANY_NAME}
