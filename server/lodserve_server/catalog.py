"""Every target that the server can run, by name."""

from collections.abc import Iterator

from lodserve_kernels.plan import Target
from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_proto.errors import NotFoundError
from lodserve_proto.wording import unknown_name


class Catalog:
    def __init__(self) -> None:
        self._targets: dict[str, Target] = dict(BY_ANY_NAME)

    def find(self, name: str) -> Target:
        target = self._targets.get(name)
        if target is None:
            raise NotFoundError(unknown_name("target", name, self._targets))
        return target

    def __iter__(self) -> Iterator[Target]:
        return iter(t for name, t in sorted(self._targets.items()) if name == t.signature.name)
