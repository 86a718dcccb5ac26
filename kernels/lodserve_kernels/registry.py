"""Every operator that a module under `ops` declares."""

import importlib
import pkgutil

from lodserve_kernels import ops
from lodserve_kernels.declaration import DECLARED, Operator
from lodserve_proto.errors import NotFoundError
from lodserve_proto.wording import unknown_name

for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_module.name}")

OPERATORS = dict(sorted(DECLARED.items()))


def find_operator(name: str) -> Operator:
    operator = OPERATORS.get(name)
    if operator is None:
        raise NotFoundError(unknown_name("operator", name, OPERATORS))
    return operator
