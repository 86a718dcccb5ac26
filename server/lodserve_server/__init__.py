"""The lodserve server and its command line. Its pipelines also run without a server:

from lodserve_server import load_pipeline

detect = load_pipeline("pipelines/detect")
detect.run({"Image": jpeg})["Out"].data
"""

import os
from typing import TYPE_CHECKING

from lodserve_server.about import version

if TYPE_CHECKING:
    from lodserve_server.in_process import LoadedPipeline

__all__ = ["load_pipeline", "version"]


def load_pipeline(folder: str | os.PathLike[str]) -> "LoadedPipeline":
    """Loads a pipeline's folder into this process, as a server with default settings would."""
    # The command line imports this package before NumPy, and also where no kernels are installed.
    from lodserve_kernels import isa

    isa.current()  # This gives a clear error where they are missing.
    from lodserve_server.in_process import LoadedPipeline

    return LoadedPipeline(folder)
