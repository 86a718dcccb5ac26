"""The parts of the server that transports and metrics use."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.liveness import Liveness
from lodserve_server.calls.regions import Regions
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.calls.scheduler import Scheduler
from lodserve_server.calls.stats import CallStats
from lodserve_server.calls.streams import Streams
from lodserve_server.calls.watcher import PipelineState
from lodserve_server.machine.core_keeper import CoreKeeper
from lodserve_server.overload.gate import Gate
from lodserve_server.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Backend:
    # Calls go through these.
    gate: Gate
    path: RequestPath
    streams: Streams
    regions: Regions
    # Status calls and metrics only read these.
    settings: Settings
    catalog: Catalog
    pipelines: Mapping[str, PipelineState]
    stats: CallStats
    scheduler: Scheduler
    cores: CoreKeeper
    liveness: Liveness
    stopping: asyncio.Event
