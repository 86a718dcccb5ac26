"""Loads a pipeline within the memory that there is, and shows that it runs."""

from pathlib import Path

from lodserve_server.machine.allocator import settled_bytes
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.loading import FILE_NAME, load_pipeline
from lodserve_server.pipelines.memory import Footprint, Reservation
from lodserve_server.pipelines.pipeline import Observer, Pipeline
from lodserve_server.pipelines.scope import Resources
from lodserve_server.pipelines.table import inside


def load_and_prove(
    folder: Path,
    resources: Resources,
    memory: Reservation | None = None,
    observe: Observer | None = None,
    text: str | None = None,
) -> Pipeline:
    """Loads a folder, makes its dry run, and fills in its footprint."""
    memory, before = memory or Reservation(), settled_bytes()
    pipeline = load_pipeline(folder, resources, memory, text)
    resident = max(settled_bytes() - before, 0)
    with inside(f"{folder.name}/{FILE_NAME}"):
        resident = memory.keep(resident, pipeline)
    memory.peak = 0
    dry_run(pipeline, observe, memory)
    pipeline.footprint = Footprint(resident, memory.peak)
    return pipeline
