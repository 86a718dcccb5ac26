"""The one way a request goes: decode, admit, check, run on a worker, encode."""

import asyncio
import logging
from time import perf_counter

from lodserve_kernels.pool import Pool
from lodserve_proto import errors
from lodserve_proto.codec import Timings
from lodserve_server.calls.call_log import Metadata, log, log_failure, log_success, request_id
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.exchange import Exchange
from lodserve_server.calls.preparation import Preparation
from lodserve_server.calls.regions import Regions
from lodserve_server.calls.repeats import Repeats
from lodserve_server.calls.scheduler import Scheduler
from lodserve_server.calls.stats import CallStats, TargetStats
from lodserve_server.overload.admission import Admission
from lodserve_server.pipelines.pipeline import PipelineCall
from lodserve_server.settings import Settings

# A client's timer fires a little before ours, and reaches us as a cancellation.
_DEADLINE_SLACK_SECONDS = 0.02


class RequestPath:
    def __init__(self, settings: Settings, catalog: Catalog, pool: Pool) -> None:
        self.settings = settings
        self.catalog = catalog
        self.pool = pool
        self.admission = Admission(pool, settings)
        self.stats = CallStats()
        self.regions = Regions(settings)
        self._repeats = Repeats(catalog)
        self.scheduler = Scheduler(pool, self.stats)
        self._logs_successes = log.isEnabledFor(logging.DEBUG)

    async def serve(self, exchange: Exchange, timeout: float | None, metadata: Metadata) -> bytes:
        """Returns the reply or raises a LodserveError, and counts and logs the call either way."""
        started = perf_counter()
        deadline = None if timeout is None else started + timeout
        self.stats.received_bytes += len(exchange.message)
        stats, admission = self.stats.unknown, self.admission
        try:
            repeat = self._repeats.find(exchange)
            target = repeat.target if repeat else self.catalog.find(exchange.target_name())
            stats = self.stats.of(target.signature.name)
            line, reserved = admission.lines[stats.name], 0
            backlog = admission.enter(line, timeout)
            try:
                if repeat:
                    reserved = admission.reserve(len(exchange.message) + repeat.layout.size)
                    call, checked = None, perf_counter()
                    work, args = repeat.work, repeat.bind(exchange)
                else:
                    call = Preparation(target, exchange, self.settings.limits)
                    reserved = admission.reserve(call.nbytes())  # Its buffers are untouched so far.
                    work, args, checked = call.plan.work, call.args, call.checked_at
                submitted = perf_counter()
                job = await (
                    self.scheduler.run(work)
                    if isinstance(work, PipelineCall)
                    else self.pool.run(work, args, deadline and deadline - submitted, stats.name)
                )
                resumed = perf_counter()
                if call:
                    call.encode()
                    self._repeats.learn(call)
            finally:
                admission.leave(line, reserved)
            finished = perf_counter()
            encoding = (submitted - checked) + (finished - resumed)
            timings = Timings(checked - started, job.queue_seconds, job.compute_seconds, encoding)
            reply = exchange.seal(timings)
        except asyncio.CancelledError:
            remaining = None if deadline is None else deadline - perf_counter()
            self._record_failure(abandonment(remaining), stats, metadata)
            raise
        except Exception as cause:
            # In a variable, the error would form a cycle with this frame and keep the request.
            raise self._record_failure(cause, stats, metadata) from None

        line.learn(job.compute_seconds, finished - started, backlog)
        stats.record_success(finished - started, timings)
        self.stats.sent_bytes += len(reply)
        if self._logs_successes:
            log_success(metadata, stats.name, timings)
        return reply

    def count_unread(self, code: str) -> None:
        """For a call that ended before its message, and so its target, was known."""
        self.stats.unknown.requests[code] += 1

    def record_unread(self, error: errors.LodserveError, metadata: Metadata) -> None:
        """Also logs it."""
        self._record_failure(error, self.stats.unknown, metadata)

    def queue_depth(self) -> int:
        return self.pool.queue_depth() + self.scheduler.queue_depth()

    def _record_failure(
        self, cause: Exception, stats: TargetStats, metadata: Metadata
    ) -> errors.LodserveError:
        call_id = request_id(metadata)
        error = _public_error(cause, call_id)
        stats.requests[error.code] += 1
        log_failure(call_id, stats.name, error, cause)
        return error if stats is self.stats.unknown else error.within(stats.name)


def abandonment(seconds_remaining: float | None) -> errors.LodserveError:
    """Why gRPC cancelled a handler, which it does not say itself."""
    if seconds_remaining is not None and seconds_remaining < _DEADLINE_SLACK_SECONDS:
        return errors.DeadlineExceededError("the deadline passed")
    return errors.CancelledError("the caller went away, or the server stopped")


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
