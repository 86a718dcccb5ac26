"""The lodserve server and its command line. Its pipelines also run without a server:

from lodserve_server import load_pipeline

detect = load_pipeline("pipelines/detect")
detect.run({"Image": jpeg})["Out"].data
"""

import os
from typing import TYPE_CHECKING, Any

from lodserve_server.about import version

if TYPE_CHECKING:
    from lodserve_server.in_process import LoadedPipeline
    from lodserve_server.runtimes.model import Model, ModelOptions, ModelPort

__all__ = ["Model", "ModelOptions", "ModelPort", "load_pipeline", "version"]


def __getattr__(name: str) -> Any:
    """What a runtime's plug-in needs is imported on first use, since it brings in NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lodserve_server.runtimes import model

    return getattr(model, name)


def load_pipeline(folder: str | os.PathLike[str]) -> "LoadedPipeline":
    """Loads a pipeline's folder into this process, as a server with default settings would."""
    # The command line imports this package before NumPy, and also where no kernels are installed.
    from lodserve_kernels import isa

    isa.current()  # This gives a clear error where they are missing.
    from lodserve_server.in_process import LoadedPipeline

    return LoadedPipeline(folder)
