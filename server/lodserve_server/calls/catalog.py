"""Every target that the server can run, by name."""

from collections.abc import Iterator

from lodserve_kernels.plan import Target
from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_proto.errors import NotFoundError, UnavailableError
from lodserve_proto.wording import unknown_name


class Catalog:
    """A pipeline wins over an operator of its name, so that a new operator breaks no deployment."""

    def __init__(self) -> None:
        self._pipelines: dict[str, Target | None] = {}  # None for one that has never loaded.
        self._targets: dict[str, Target | None] = dict(BY_ANY_NAME)
        self.hidden: set[str] = set()  # Operators that lost one of their names to a pipeline.

    def find(self, name: str) -> Target:
        target = self._targets.get(name)
        if target is not None:
            return target
        if name in self._targets:
            raise UnavailableError(
                f"the pipeline {name} failed to load; `lodserve status` says why"
            )
        raise NotFoundError(unknown_name("target", name, self._targets))

    def __iter__(self) -> Iterator[Target]:
        by_name = sorted(self._targets.items())
        return (target for name, target in by_name if target and name == target.signature.name)

    def install(self, pipeline: Target) -> None:
        self._replace(self._pipelines | {pipeline.signature.name: pipeline})

    def mark_broken(self, name: str) -> None:
        self._replace(self._pipelines | {name: None})

    def remove(self, name: str) -> None:
        self._replace({key: value for key, value in self._pipelines.items() if key != name})

    def _replace(self, pipelines: dict[str, Target | None]) -> None:
        # New dicts, as the metrics thread may be reading the old ones. Pipelines are listed first.
        self._pipelines = pipelines
        self._targets = {**pipelines, **BY_ANY_NAME, **pipelines}
        self.hidden = {BY_ANY_NAME[n].signature.name for n in pipelines if n in BY_ANY_NAME}
