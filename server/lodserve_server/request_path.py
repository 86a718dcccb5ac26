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
from lodserve_server.catalog import Catalog
from lodserve_server.metrics.calls import CallStats, TargetStats
from lodserve_server.settings import Settings

log = logging.getLogger(__name__)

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

    async def serve(self, exchange: Exchange, timeout: float | None) -> bytes:
        """Returns the reply or raises a LodserveError, and counts the call either way."""
        started = perf_counter()
        deadline = None if timeout is None else started + timeout
        self.stats.received_bytes += exchange.size
        stats = self.stats.unknown
        try:
            target = self.catalog.find(exchange.target_name())
            stats = self.stats.of(target.signature.name)
            return await self._run(target, exchange, stats, started, deadline)
        except asyncio.CancelledError:
            expired = deadline is not None and perf_counter() > deadline - _DEADLINE_SLACK_SECONDS
            stats.requests[
                (errors.DeadlineExceededError if expired else errors.CancelledError).code
            ] += 1
            raise
        except Exception as cause:
            # In a variable, the error would form a cycle with this frame and keep the request.
            raise self._count_failure(cause, stats) from None

    def _count_failure(self, cause: Exception, stats: TargetStats) -> errors.LodserveError:
        error = _public_error(cause, stats.name)
        stats.requests[error.code] += 1
        return error if stats is self.stats.unknown else error.within(stats.name)

    async def _run(
        self,
        target: Target,
        exchange: Exchange,
        stats: TargetStats,
        started: float,
        deadline: float | None,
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
        return reply


def _select(outputs: Mapping[str, _Value], wanted: Sequence[str]) -> Mapping[str, _Value]:
    for name in wanted:
        if name not in outputs:
            raise errors.InvalidArgumentError(f"this call does not give the output {name}")
    return {name: outputs[name] for name in wanted} if wanted else outputs


def _public_error(cause: Exception, target: str) -> errors.LodserveError:
    """What the caller may know: never a traceback or a path."""
    if isinstance(cause, errors.LodserveError):
        return cause
    if isinstance(cause, MemoryError):
        return errors.OverloadedError("the server is out of memory")
    log.error("a call to %s failed", target, exc_info=cause)
    return errors.InternalError("the call failed on the server; its log has the details")
