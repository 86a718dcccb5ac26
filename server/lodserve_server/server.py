"""Assembles the server from its layers, starts it and stops it."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
)
from functools import partial

from prometheus_client.registry import Collector

from lodserve_kernels import isa
from lodserve_kernels.pool import Pool
from lodserve_server.about import version
from lodserve_server.access.policy import Access, load_access, summary
from lodserve_server.banner import banner
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.call_log import log_if_slow
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.liveness import Liveness
from lodserve_server.calls.regions import Regions
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.calls.resources import resources_for
from lodserve_server.calls.scheduler import Scheduler
from lodserve_server.calls.sessions import Sessions
from lodserve_server.calls.stats import CallStats
from lodserve_server.calls.streams import Streams
from lodserve_server.calls.watcher import PipelineState, Watcher
from lodserve_server.logs import fields
from lodserve_server.machine.allocator import avoid_huge_pages
from lodserve_server.machine.core_keeper import CoreKeeper
from lodserve_server.machine.core_plan import CorePlan
from lodserve_server.metrics.board import BoardCollector
from lodserve_server.metrics.collector import ServerCollector
from lodserve_server.metrics.exporter import export_metrics
from lodserve_server.metrics.load import LoadCollector
from lodserve_server.metrics.pipelines import PipelineCollector
from lodserve_server.metrics.rpcs import RpcCollector
from lodserve_server.overload.gate import Gate
from lodserve_server.overload.memory import MemoryGauge
from lodserve_server.overload.working_memory import WorkingMemory
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.settings import MIB, Settings
from lodserve_server.tracing.environment import tracing
from lodserve_server.transports.grpc.internals import hang_up
from lodserve_server.transports.grpc.server import serving_grpc

log = logging.getLogger(__name__)

_SMALL_MEMORY = 1024 * MIB


@asynccontextmanager
async def serving(settings: Settings, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Starts the server. Set `stopping` before leaving, which lets accepted calls finish."""
    async with AsyncExitStack() as stack:
        if settings.http_port is not None:
            import_extra("aiohttp", "http")  # Before the pipelines take their time to load.
        access = stack.enter_context(load_access(settings))
        backend = await _start_backend(settings, stopping, stack)
        grpc_server = await stack.enter_async_context(serving_grpc(backend, access))
        counters: list[Collector] = [RpcCollector(grpc_server.counts)]
        http_url = None
        if settings.http_port is not None:
            from lodserve_server.metrics.routes import RouteCollector
            from lodserve_server.transports.http.server import serving_http

            http = serving_http(backend, access, settings.http_port)
            http_url, http_counts = await stack.enter_async_context(http)
            counters.append(RouteCollector(http_counts))
        metrics_url = None
        if not settings.no_metrics:
            metrics_url = stack.enter_context(_metrics(backend, counters, access))

        cores, pool = backend.cores, backend.cores.pool
        gc.freeze()  # Full collections would otherwise walk every imported module, mid-call.
        addresses = grpc_server.address, http_url, metrics_url, grpc_server.health_address
        if settings.log_format == "json":
            _log_start(*addresses, cores.plan, pool, settings)
        else:
            print(banner(*addresses, cores.plan, pool.workers(), settings), flush=True)
        yield
        log.info("stopping", extra=fields(in_flight=backend.gate.in_flight))
        await grpc_server.drain()


async def _start_backend(
    settings: Settings, stopping: asyncio.Event, stack: AsyncExitStack
) -> Backend:
    cores = stack.enter_context(closing(CoreKeeper(settings.cores, pin=not settings.no_pin)))
    memory = WorkingMemory(cores.pool)
    if settings.pipelines and memory.limit <= _SMALL_MEMORY:
        avoid_huge_pages()
    catalog, stats, scheduler = Catalog(), CallStats(), Scheduler(cores.pool, memory)
    cores.listeners.append(lambda _: scheduler.dispatch())
    liveness = Liveness(cores.pool, settings.stuck_after)
    _run_beside(stack, cores.keep(), liveness.watch(), liveness.feed_systemd())
    pipelines = await _load_pipelines(settings, catalog, cores, memory, stack)

    # The gauge starts after the pipelines, since their models belong to the size at rest.
    gauge = MemoryGauge(settings.max_in_flight_size, memory)
    _run_beside(stack, gauge.keep_tidy())
    gate = stack.enter_context(closing(Gate(settings, cores.pool, gauge, stopping, hang_up)))
    sessions = Sessions(settings)
    _run_beside(stack, sessions.keep_tidy())
    path = RequestPath(catalog, gate, scheduler, stats, settings.limits, sessions)
    if settings.slow_after:
        path.observers.append(partial(log_if_slow, settings.slow_after))
    stack.enter_context(tracing(path.observers, stats))
    return Backend(
        gate=gate,
        path=path,
        streams=Streams(path, gate, stopping),
        regions=Regions(settings),
        settings=settings,
        catalog=catalog,
        pipelines=pipelines,
        stats=stats,
        scheduler=scheduler,
        cores=cores,
        liveness=liveness,
        stopping=stopping,
    )


def _metrics(
    backend: Backend, counters: list[Collector], access: Access
) -> AbstractContextManager[str]:
    settings, certificates = backend.settings, access.certificates
    collectors = [
        ServerCollector(backend),
        LoadCollector(backend),
        PipelineCollector(backend.pipelines, backend.stats),
        *counters,
        BoardCollector(backend.cores.pool.workers),
    ]
    https = certificates.for_metrics if certificates and settings.metrics_tls else None
    host = settings.metrics_host or settings.host
    return export_metrics(host, settings.metrics_port, collectors, https)


def _run_beside(stack: AsyncExitStack, *chores: Coroutine[None, None, None]) -> None:
    for chore in chores:
        stack.callback(asyncio.create_task(chore).cancel)


async def _load_pipelines(
    settings: Settings,
    catalog: Catalog,
    cores: CoreKeeper,
    memory: WorkingMemory,
    stack: AsyncExitStack,
) -> Mapping[str, PipelineState]:
    """Returns a live view of their states, once they are warm."""
    if settings.pipelines is None:
        return {}
    watcher = Watcher(settings.pipelines, resources_for(settings, cores.plan), catalog, memory)
    cores.listeners.append(lambda plan: watcher.grant(resources_for(settings, plan)))
    await watcher.load_all()
    _run_beside(stack, watcher.follow_grants())
    if settings.reload_interval:
        _run_beside(stack, watcher.watch(settings.reload_interval))
    return watcher.states


def _log_start(
    address: str,
    http_url: str | None,
    metrics_url: str | None,
    health_address: str | None,
    core_plan: CorePlan,
    pool: Pool,
    settings: Settings,
) -> None:
    facts = fields(
        version=version(),
        address=address,
        unix=settings.unix and str(settings.unix),
        http_url=http_url,
        metrics_url=metrics_url,
        health_address=health_address,
        access=summary(settings),
        isa=isa.current(),
        workers=[{"name": w.name, "cpu": w.cpu, "pinned": w.pinned} for w in pool.workers()],
        core_plan=core_plan.reason,
    )
    # Like the banner, it appears at every log level: only it tells which ports were picked.
    always = log.getChild("start")
    always.setLevel(logging.INFO)
    always.info("serving", extra=facts)
