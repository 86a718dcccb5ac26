"""The instruction set that kernels run on: the CPU's best, or the one in LODSERVE_ISA."""

import os
from pathlib import Path

from lodserve_kernels import _native
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

_current: str | None = None


def supported() -> list[str]:
    """What this CPU can run, best first."""
    return _native.supported_isas()


def current() -> str:
    """The instruction set in use. The first call loads its kernels."""
    return _current or select(os.environ.get("LODSERVE_ISA", "").lower() or supported()[0])


def select(name: str) -> str:
    """Switches the whole process to another instruction set."""
    global _current
    if name not in supported():
        raise InvalidArgumentError(
            f"LODSERVE_ISA is {shown(name)}, but this CPU runs only {', '.join(supported())}"
        )
    _native.open_library(str(Path(_native.__file__).with_name(f"liblodserve_{name}.so")))
    _current = name
    return name
