"""The instruction set that kernels run on: the CPU's best, or the one in LODSERVE_ISA.

The compiled module is imported on first use, so that a client-only install can read declarations.
"""

import os
from collections.abc import Callable
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError, UnavailableError
from lodserve_proto.wording import shown

_current: str | None = None


def supported() -> list[str]:
    """What this CPU can run, best first."""
    try:
        from lodserve_kernels._native import supported_isas
    except ModuleNotFoundError:
        raise UnavailableError(
            "this installation has only the client; the kernels need one with a C++ compiler"
        ) from None
    return supported_isas()


def current() -> str:
    """The instruction set in use. The first call loads its kernels."""
    return _current or select(os.environ.get("LODSERVE_ISA", "").lower() or supported()[0])


def select(name: str) -> str:
    """Switches the whole process to another instruction set."""
    global _current, call_kernel
    if name not in supported():
        raise InvalidArgumentError(
            f"LODSERVE_ISA is {shown(name)}, but this CPU runs only {', '.join(supported())}"
        )
    from lodserve_kernels import _native

    _native.open_library(str(Path(_native.__file__).with_name(f"liblodserve_{name}.so")))
    _current, call_kernel = name, _native.call_kernel
    return name


def _load_and_call(name: str, args: tuple[object, ...]) -> None:
    current()
    call_kernel(name, args)


# Runs a kernel on the calling thread. `select` puts the compiled function here.
call_kernel: Callable[[str, tuple[object, ...]], None] = _load_and_call
