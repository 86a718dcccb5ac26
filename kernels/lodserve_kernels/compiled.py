"""The compiled functions that planning uses.

Each is loaded on first use, so that a client-only install can read declarations.
"""

from typing import TYPE_CHECKING

from lodserve_kernels import isa

if TYPE_CHECKING:
    from lodserve_kernels._native import call_key, pack_attrs, run_kernel, tensor_of

__all__ = ["call_key", "pack_attrs", "run_kernel", "tensor_of"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(name)
    isa.current()
    from lodserve_kernels import _native

    function = globals()[name] = getattr(_native, name)
    return function
