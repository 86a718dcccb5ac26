"""lodserve.v1.InferenceService."""

import asyncio
import time
from collections.abc import Awaitable, Mapping

from lodserve_kernels import isa
from lodserve_proto import codec
from lodserve_proto.errors import LodserveError
from lodserve_proto.v1 import inference_pb2 as pb
from lodserve_server.about import version
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.calls.stats import BOUNDS_SECONDS
from lodserve_server.calls.watcher import PipelineState
from lodserve_server.machine.core_keeper import CoreKeeper
from lodserve_server.transports.grpc.call_io import Context
from lodserve_server.transports.grpc.rpc import Method, query, unary
from lodserve_server.transports.grpc.screening import field_mask, peek
from lodserve_server.transports.grpc.streaming import Frame, Framing, frame_stream
from lodserve_server.transports.grpc.v1.describe import describe
from lodserve_server.transports.grpc.v1.run_exchange import RunExchange

_LONGEST_TIMEOUT = 1e8
_FRAME_OPTIONS = field_mask(
    pb.RunStreamRequest, "timeout_seconds", "latest", "wants_receipt", "skipped"
)
_DROPPED = pb.RunStreamResponse(dropped=True).SerializeToString()
_RECEIPT = pb.RunStreamResponse(receipt=True).SerializeToString()


class InferenceService:
    name = codec.SERVICE

    def __init__(
        self,
        path: RequestPath,
        cores: CoreKeeper,
        pipelines: Mapping[str, PipelineState],
        stopping: asyncio.Event,
    ) -> None:
        self._pipelines = pipelines
        self._path = path
        self._stopping = stopping
        self._cores = cores
        self._started = time.monotonic()
        self._version = version()

    def methods(self) -> dict[str, Method]:
        return {
            "Run": unary(self._run),
            "RunStream": frame_stream(self._path, self._stopping, Framing(self._frame, _failure)),
            "ListTargets": query(pb.ListTargetsRequest, self._list_targets),
            "Describe": query(pb.DescribeRequest, self._describe),
            "Status": query(pb.StatusRequest, self._status),
        }

    def _run(self, request: bytes, context: Context) -> Awaitable[bytes]:
        exchange = self._exchange(request, context)
        return self._path.serve(exchange, context.time_remaining(), context.invocation_metadata)

    def _exchange(self, message: bytes, context: Context) -> RunExchange:
        shared = RegionAccess(self._path.regions, context.peer)
        return RunExchange(message, self._path.settings.limits, shared)

    def _frame(self, message: bytes, context: Context) -> Frame[RunExchange]:
        exchange = self._exchange(message, context)
        try:
            request = peek(pb.RunStreamRequest, message, _FRAME_OPTIONS, self._path.settings.limits)
        except LodserveError:
            return Frame(exchange)
        seconds = request.timeout_seconds
        return Frame(
            exchange,
            timeout=seconds if 0 < seconds < _LONGEST_TIMEOUT else None,
            if_dropped=_DROPPED if request.latest else None,
            receipt=_RECEIPT if request.wants_receipt else None,
            skipped=request.skipped,
        )

    def _list_targets(self, request: pb.ListTargetsRequest) -> pb.ListTargetsResponse:
        return pb.ListTargetsResponse(targets=map(describe, self._path.catalog))

    def _describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        return pb.DescribeResponse(target=describe(self._path.catalog.find(request.target)))

    def _status(self, request: pb.StatusRequest) -> pb.StatusResponse:
        path, plan = self._path, self._cores.plan
        return pb.StatusResponse(
            version=self._version,
            isa=isa.current(),
            uptime_seconds=time.monotonic() - self._started,
            core_plan=pb.CorePlan(
                choice=plan.choice,
                reason=plan.reason,
                allowed_cpus=[core.cpu for core in plan.allowed],
                quota_cpus=plan.quota,
            ),
            workers=[
                {field: getattr(worker, field) for field in pb.Worker.DESCRIPTOR.fields_by_name}
                for worker in path.pool.workers()
            ],
            queue_depth=path.queue_depth(),
            in_flight=path.admission.in_flight,
            targets=[
                pb.TargetStats(
                    target=stats.name,
                    requests=stats.requests,
                    duration_counts=stats.duration.counts,
                    duration_sum_seconds=stats.duration.sum,
                )
                for stats in path.stats.called()
            ],
            duration_bounds_seconds=BOUNDS_SECONDS,
            pipelines=[
                pb.PipelineStatus(
                    name=name,
                    ready=bool(state.loaded_at),
                    error=state.error,
                    loaded_at=state.loaded_at,
                )
                for name, state in sorted(self._pipelines.items())
            ],
        )


def _failure(exchange: RunExchange, error: LodserveError) -> bytes:
    failure = pb.FrameError(code=error.code, reason=error.reason, message=str(error))
    return pb.RunStreamResponse(error=failure).SerializeToString()
