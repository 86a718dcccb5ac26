"""Every operator that a module under `ops` declares."""

import importlib
import pkgutil
import re

from lodserve_kernels import ops
from lodserve_kernels.declaration import DECLARED, Operator
from lodserve_proto.errors import NotFoundError
from lodserve_proto.wording import unknown_name

for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_module.name}")

OPERATORS = dict(sorted(DECLARED.items()))

# An operator also answers to its name without Paddle's version: top_k is top_k_v2.
BY_ANY_NAME = {re.sub(r"(_v2|3)$", "", name): op for name, op in OPERATORS.items()} | OPERATORS


def find_operator(name: str) -> Operator:
    operator = BY_ANY_NAME.get(name) if isinstance(name, str) else None
    if operator is None:
        raise NotFoundError(unknown_name("operator", name, OPERATORS))
    return operator
