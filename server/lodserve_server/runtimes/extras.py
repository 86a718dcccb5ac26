"""Imports the library of an optional extra when it is first needed."""

import importlib
from typing import Any

from lodserve_proto.errors import InvalidArgumentError


def import_extra(module: str, extra: str) -> Any:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name in (package, module):
            raise missing_extra(package, extra) from None
        raise InvalidArgumentError(
            f"{package}, of the extra [{extra}], is installed but cannot be imported: {error}"
        ) from None


def missing_extra(package: str, extra: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"this needs {package}: install lodserve with its extra [{extra}]")
