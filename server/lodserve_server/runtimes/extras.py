"""Imports the library of an optional extra when it is first needed."""

import importlib
from typing import Any

from lodserve_proto.errors import InvalidArgumentError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InvalidArgumentError(
            f"this needs {module.partition('.')[0]}: install lodserve with its extra [{extra}]"
        ) from None
