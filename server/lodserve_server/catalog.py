"""Every target that the server can run, by name."""

from collections.abc import Iterator

from lodserve_kernels.plan import Target
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.errors import NotFoundError
from lodserve_proto.wording import unknown_name


class Catalog:
    def __init__(self) -> None:
        self._targets: dict[str, Target] = dict(OPERATORS)

    def find(self, name: str) -> Target:
        target = self._targets.get(name)
        if target is None:
            raise NotFoundError(unknown_name("target", name, self._targets))
        return target

    def __iter__(self) -> Iterator[Target]:
        return iter(sorted(self._targets.values(), key=lambda target: target.signature.name))
