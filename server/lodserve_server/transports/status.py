"""The server's status as a protobuf message."""

import time

from lodserve_kernels import isa
from lodserve_proto.v1 import inference_pb2 as pb
from lodserve_server.about import version
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.stats import BOUNDS_SECONDS
from lodserve_server.transports.board_status import board_status


class Status:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._started = time.monotonic()
        self._version = version()

    def now(self) -> pb.StatusResponse:
        backend, plan = self._backend, self._backend.cores.plan
        states = backend.path.sessions.usage()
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
                for worker in backend.cores.pool.workers()
            ],
            queue_depth=backend.scheduler.queue_depth(),
            in_flight=backend.gate.in_flight,
            session_states=states.sessions,
            stream_states=states.streams,
            state_bytes=states.nbytes,
            **board_status(),
            targets=[
                pb.TargetStats(
                    target=stats.name,
                    requests=stats.requests,
                    duration_counts=stats.duration.counts,
                    duration_sum_seconds=stats.duration.sum,
                )
                for stats in backend.stats.called()
            ],
            duration_bounds_seconds=BOUNDS_SECONDS,
            pipelines=[
                pb.PipelineStatus(
                    name=name,
                    ready=bool(state.loaded_at),
                    error=state.error,
                    loaded_at=state.loaded_at,
                    version=state.version,
                    warnings=state.warnings,
                    resident_bytes=state.footprint.resident_bytes,
                    working_bytes=state.footprint.working_bytes,
                )
                for name, state in sorted(backend.pipelines.items())
            ],
        )
