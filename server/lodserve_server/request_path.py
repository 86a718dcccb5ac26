"""The one way a request goes: decode, admit, check, run on a worker, encode."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Protocol, TypeVar

from lodserve_kernels.plan import Output, Target
from lodserve_kernels.pool import Pool
from lodserve_proto import errors
from lodserve_proto.attributes import Attribute
from lodserve_proto.codec import Timings
from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.admission import Admission
from lodserve_server.call_log import Metadata, log, log_failure, log_success, request_id
from lodserve_server.catalog import Catalog
from lodserve_server.metrics.calls import CallStats, TargetStats
from lodserve_server.settings import Settings

# A client's timer fires a little before ours, and reaches us as a cancellation.
_DEADLINE_SLACK_SECONDS = 0.02

_Value = TypeVar("_Value")


class Exchange(Protocol):
    """One request and its reply, in a transport's own format. Methods are called in order."""

    size: int

    def target_name(self) -> str: ...

    def decode(self) -> tuple[Tensors, dict[str, Attribute], Sequence[str]]:
        """The inputs, the attributes, and the outputs asked for."""

    def reserve(self, outputs: Mapping[str, Output]) -> Mapping[str, Array]:
        """Offers buffers inside the reply. Skipped if the outputs' sizes depend on the data."""

    def encode(self, outputs: Mapping[str, Tensor]) -> None: ...

    def seal(self, timings: Timings) -> bytes: ...


class RequestPath:
    def __init__(self, settings: Settings, catalog: Catalog, pool: Pool) -> None:
        self.settings = settings
        self.catalog = catalog
        self.pool = pool
        self.admission = Admission(len(pool.workers()), settings.max_queue)
        self.stats = CallStats()
        self._logs_successes = log.isEnabledFor(logging.DEBUG)

    async def serve(self, exchange: Exchange, timeout: float | None, metadata: Metadata) -> bytes:
        """Returns the reply or raises a LodserveError, and counts and logs the call either way."""
        started = perf_counter()
        deadline = None if timeout is None else started + timeout
        self.stats.received_bytes += exchange.size
        stats = self.stats.unknown
        try:
            target = self.catalog.find(exchange.target_name())
            stats = self.stats.of(target.signature.name)
            return await self._run(target, exchange, stats, started, deadline, metadata)
        except asyncio.CancelledError:
            remaining = None if deadline is None else deadline - perf_counter()
            self._record_failure(abandonment(remaining), stats, metadata)
            raise
        except Exception as cause:
            # In a variable, the error would form a cycle with this frame and keep the request.
            raise self._record_failure(cause, stats, metadata) from None

    def _record_failure(
        self, cause: Exception, stats: TargetStats, metadata: Metadata
    ) -> errors.LodserveError:
        call_id = request_id(metadata)
        error = _public_error(cause, call_id)
        stats.requests[error.code] += 1
        log_failure(call_id, stats.name, error, cause)
        return error if stats is self.stats.unknown else error.within(stats.name)

    async def _run(
        self,
        target: Target,
        exchange: Exchange,
        stats: TargetStats,
        started: float,
        deadline: float | None,
        metadata: Metadata,
    ) -> bytes:
        inputs, attrs, wanted = exchange.decode()
        with self.admission:
            target.signature.check_outputs(wanted)
            plan = target.plan(inputs, attrs)
            plan.check_size(self.settings.max_output_size)
            checked = perf_counter()

            reserved = {} if plan.finish else exchange.reserve(_select(plan.outputs, wanted))
            buffers = [
                reserved[name] if name in reserved else output.allocate()
                for name, output in plan.outputs.items()
            ]
            submitted = perf_counter()
            timeout = None if deadline is None else deadline - submitted
            job = await self.pool.run(plan.work, (*buffers, *plan.args), timeout)
            resumed = perf_counter()

            exchange.encode(_select(plan.results(buffers), wanted))
        finished = perf_counter()
        timings = Timings(
            decode=checked - started,
            queue=job.queue_seconds,
            compute=job.compute_seconds,
            encode=(submitted - checked) + (finished - resumed),
        )
        reply = exchange.seal(timings)
        stats.record_success(finished - started, timings)
        self.stats.sent_bytes += len(reply)
        if self._logs_successes:
            log_success(metadata, stats.name, timings)
        return reply


def abandonment(seconds_remaining: float | None) -> errors.LodserveError:
    """Why gRPC cancelled a handler, which it does not say itself."""
    if seconds_remaining is not None and seconds_remaining < _DEADLINE_SLACK_SECONDS:
        return errors.DeadlineExceededError("the deadline passed")
    return errors.CancelledError("the caller went away, or the server stopped")


def _select(outputs: Mapping[str, _Value], wanted: Sequence[str]) -> Mapping[str, _Value]:
    for name in wanted:
        if name not in outputs:
            raise errors.InvalidArgumentError(f"this call does not give the output {name}")
    return {name: outputs[name] for name in wanted} if wanted else outputs


def _public_error(cause: Exception, call_id: str) -> errors.LodserveError:
    """What the caller may know: never a traceback or a path."""
    if isinstance(cause, errors.InternalError):
        return errors.InternalError(f"{cause} (request id {call_id})")
    if isinstance(cause, errors.LodserveError):
        return cause
    if isinstance(cause, MemoryError):
        return errors.OverloadedError("the server is out of memory")
    return errors.InternalError(
        f"the call failed on the server; its log has the details (request id {call_id})"
    )
