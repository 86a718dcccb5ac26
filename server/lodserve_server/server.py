"""Assembles the server from its layers, starts it and stops it."""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import grpc

from lodserve_kernels import isa
from lodserve_kernels.pool import Pool
from lodserve_server.about import version
from lodserve_server.access.policy import load_access, summary
from lodserve_server.access.tokens import Tokens
from lodserve_server.banner import banner
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.liveness import Liveness
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.calls.resources import resources_for
from lodserve_server.calls.watcher import PipelineState, Watcher
from lodserve_server.logs import fields
from lodserve_server.machine.core_keeper import CoreKeeper
from lodserve_server.machine.core_plan import CorePlan
from lodserve_server.metrics.board import BoardCollector
from lodserve_server.metrics.collector import ServerCollector
from lodserve_server.metrics.exporter import export_metrics
from lodserve_server.metrics.load import TrafficCollector
from lodserve_server.metrics.pipelines import PipelineCollector
from lodserve_server.metrics.rpcs import RpcCollector
from lodserve_server.overload.memory import MemoryGauge
from lodserve_server.settings import Settings
from lodserve_server.transports.addresses import format_address
from lodserve_server.transports.grpc.counts import MethodCounts
from lodserve_server.transports.grpc.health import HealthService
from lodserve_server.transports.grpc.health_port import health_port
from lodserve_server.transports.grpc.listening import listen, listen_unix
from lodserve_server.transports.grpc.oip.service import OipService
from lodserve_server.transports.grpc.options import grpc_options
from lodserve_server.transports.grpc.reflection import ReflectionService
from lodserve_server.transports.grpc.router import add_service
from lodserve_server.transports.grpc.rpc import Method
from lodserve_server.transports.grpc.traffic import Traffic
from lodserve_server.transports.grpc.v1.service import InferenceService

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(settings: Settings, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Starts the server. Set `stopping` before leaving, which lets accepted calls finish."""
    async with AsyncExitStack() as stack:
        certificates, tokens = stack.enter_context(load_access(settings))
        cores = stack.enter_context(closing(CoreKeeper(settings.cores, pin=not settings.no_pin)))
        pool = cores.pool
        path = RequestPath(settings, Catalog(), pool)

        cores.listeners.append(lambda _: path.scheduler.follow_pool())
        liveness = Liveness(pool, settings.stuck_after)
        _run_beside(stack, cores.keep(), liveness.watch(), liveness.feed_systemd())

        pipelines = await _load_pipelines(path, cores, stack)

        gauge = stack.enter_context(closing(MemoryGauge(path.admission.max_bytes)))
        _run_beside(stack, gauge.keep_tidy())
        traffic = stack.enter_context(closing(Traffic(path, gauge, stopping)))
        rpcs: MethodCounts = {}
        inference = InferenceService(path, cores, pipelines, stopping)
        oip = OipService(path, pipelines, stopping, liveness)
        health = HealthService([inference.name, oip.name], stopping, liveness).methods()
        server = _grpc_server(traffic, inference, oip, health, rpcs, tokens)
        tls = certificates.for_grpc() if certificates else None
        port = listen(server, settings.host, settings.port, "--port", tls)
        address = format_address(settings.host, port)
        if settings.unix:
            stack.enter_context(listen_unix(server, settings.unix))
        await server.start()
        stack.push_async_callback(server.stop, None)

        health_address = None
        if settings.health_port is not None:
            probes = health_port(settings.host, settings.health_port, health["Check"], traffic)
            health_address = await stack.enter_async_context(probes)

        metrics_url = None
        if not settings.no_metrics:
            host = settings.metrics_host or settings.host
            collectors = [
                ServerCollector(path, cores, liveness),
                PipelineCollector(pipelines, path.stats),
                RpcCollector(rpcs),
                TrafficCollector(traffic),
                BoardCollector(pool.workers),
            ]
            https = certificates.for_https if certificates and settings.metrics_tls else None
            exporter = export_metrics(host, settings.metrics_port, collectors, https)
            metrics_url = stack.enter_context(exporter)

        gc.freeze()  # Full collections would otherwise walk every imported module, mid-call.
        addresses = address, metrics_url, health_address
        if settings.log_format == "json":
            _log_start(*addresses, cores.plan, pool, settings)
        else:
            print(banner(*addresses, cores.plan, pool.workers(), settings), flush=True)
        yield
        log.info("stopping", extra=fields(in_flight=path.admission.in_flight))
        await _stop(server, traffic, settings.grace)


async def _stop(server: grpc.aio.Server, traffic: Traffic, grace: float) -> None:
    """gRPC's own grace closes a socket straight after its last reply, and a reset can then cut
    that reply off. Begun after the replies, it first waits for each client to answer a ping."""
    deadline = time.monotonic() + grace
    with suppress(TimeoutError):
        await asyncio.wait_for(traffic.drained(), grace)
    await server.stop(max(deadline - time.monotonic(), 0))


def _run_beside(stack: AsyncExitStack, *chores: Coroutine[None, None, None]) -> None:
    for chore in chores:
        stack.callback(asyncio.create_task(chore).cancel)


async def _load_pipelines(
    path: RequestPath, cores: CoreKeeper, stack: AsyncExitStack
) -> Mapping[str, PipelineState]:
    """Returns a live view of their states, once they are warm."""
    settings = path.settings
    if settings.pipelines is None:
        return {}
    watcher = Watcher(settings.pipelines, resources_for(settings, cores.plan), path.catalog)
    cores.listeners.append(lambda plan: watcher.grant(resources_for(settings, plan)))
    await watcher.load_all()
    _run_beside(stack, watcher.follow_grants())
    if settings.reload_interval:
        _run_beside(stack, watcher.watch(settings.reload_interval))
    return watcher.states


def _log_start(
    address: str,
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


def _grpc_server(
    traffic: Traffic,
    inference: InferenceService,
    oip: OipService,
    health: Mapping[str, Method],
    rpcs: MethodCounts,
    tokens: Tokens | None,
) -> grpc.aio.Server:
    server = grpc.aio.server(options=grpc_options(traffic.path.settings))
    reflection = ReflectionService(
        [inference.name, HealthService.name], {oip.name: oip.declaration}
    )
    for service in (inference, oip, reflection):
        add_service(server, service.name, service.methods(), rpcs, traffic, tokens)
    add_service(server, HealthService.name, health, rpcs, traffic, tokens)
    return server
