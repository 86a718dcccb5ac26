"""The one way a request goes: admit, decode, check, run on a worker, encode."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import cast

from lodserve_kernels.limits import Limits
from lodserve_proto import errors
from lodserve_proto.codec import Timings
from lodserve_server.calls.call_log import log, log_failure, log_success
from lodserve_server.calls.call_record import CallRecord, Observer, Progress
from lodserve_server.calls.catalog import Catalog, Target
from lodserve_server.calls.exchange import Conversion, Exchange
from lodserve_server.calls.pipeline_tasks import StatefulTask
from lodserve_server.calls.preparation import Preparation
from lodserve_server.calls.repeats import Repeats
from lodserve_server.calls.scheduler import Scheduler
from lodserve_server.calls.sessions import Sessions
from lodserve_server.calls.stats import CallStats, TargetStats
from lodserve_server.calls.tasks import Task
from lodserve_server.calls.turns import Turn
from lodserve_server.context import CallContext
from lodserve_server.overload.gate import Gate, Ticket
from lodserve_server.overload.link import Link
from lodserve_server.pipelines.pipeline import PipelineCall

# A client's timer fires a little before the server's, and arrives as a cancellation.
_DEADLINE_SLACK_SECONDS = 0.02


@dataclass(slots=True)
class Request:
    """A call or a frame between `start` and `finish`."""

    exchange: Exchange
    task: Task
    preparation: Preparation | None  # None for a repeat of an earlier request.
    started: float
    checked: float


class RequestPath:
    """Takes requests from a transport to the scheduler and back, and counts how they end.

    A unary call takes `answer`. A stream calls `start` for each frame, and then `finish`, `abandon`
    or `withdraw`. They raise only errors that the caller may see. `observers` learn of each
    call that ends.
    """

    def __init__(
        self,
        catalog: Catalog,
        gate: Gate,
        scheduler: Scheduler,
        stats: CallStats,
        limits: Limits,
        sessions: Sessions,
    ) -> None:
        self.sessions = sessions
        self._catalog = catalog
        self._gate = gate
        self._scheduler = scheduler
        self._stats = stats
        self._limits = limits
        self._repeats = Repeats(catalog)
        self.observers: list[Observer] = [log_success] if log.isEnabledFor(logging.DEBUG) else []

    async def answer(
        self,
        exchange_for: Callable[[bytes, str], Exchange],
        link: Link,
        conversion: Conversion | None = None,
    ) -> bytes:
        """Returns the reply to a unary call. `exchange_for` gets the message and the peer."""
        call, unknown = link.call, self._stats.unknown
        try:
            ticket = self._gate.enter_call(link)
        except errors.LodserveError as refusal:
            unknown.requests[refusal.code] += 1  # The gate logs these, in bulk.
            self._report(call, unknown, Progress(), error=refusal)
            raise
        with ticket:
            try:
                message = await ticket.receive()
            except (errors.LodserveError, MemoryError) as cause:
                raise self._record_failure(cause, unknown, call, Progress()) from None
            except BaseException:
                why = link.interruption or abandonment(call)
                unknown.requests[why.code] += 1
                self._report(call, unknown, Progress(), error=why)
                raise
            received = await self._parse(conversion, message, ticket) if conversion else None
            done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            request = self.start(exchange_for(message, link.peer), ticket, partial(resolve, done))
            request.started = received or request.started
            try:
                await done
            except asyncio.CancelledError:
                self.abandon(request, abandonment(call))
                raise
            if conversion:
                return ticket.reply_with(await self._render(conversion, request, ticket))
            return ticket.reply_with(self.finish(request))

    def start(self, exchange: Exchange, ticket: Ticket, on_done: Callable[[], object]) -> Request:
        """Admits, decodes and checks a request, and gives it and `on_done` to the scheduler."""
        started, call, stats = perf_counter(), ticket.call, self._stats.unknown
        self._stats.received_bytes += len(exchange.message)
        turn = None
        try:
            repeat = self._repeats.find(exchange)
            target = repeat.target if repeat else self._catalog.find(exchange.target_name())
            stats = self._stats.of(target.signature.name)
            if target.keeps_state:
                turn = self._take_turn(target, exchange, call)  # A refused frame counts too.
            has_deadline = call.deadline is not None
            ticket.admit(self._scheduler.expected_wait(stats.name, call) if has_deadline else 0)
            if repeat:
                ticket.reserve(len(exchange.message) + repeat.layout.size)
                preparation, checked = None, perf_counter()
                work, args = repeat.work, repeat.bind(exchange)
            else:
                preparation = Preparation(target, exchange, self._limits)
                ticket.reserve(preparation.nbytes())  # Its buffers are untouched so far.
                checked = preparation.checked_at
                work, args = preparation.plan.work, preparation.args
            if turn:
                task: Task = StatefulTask(cast(PipelineCall, work), ticket, stats, turn)
            else:
                task = target.task_type(work, args, call, stats)
            self._scheduler.submit(task, on_done)
        except Exception as cause:
            if turn:
                turn.refuse()
            # In a variable, the error would form a cycle with this frame and keep the request.
            raise self._record_failure(cause, stats, call, Progress(started), exchange) from None
        return Request(exchange, task, preparation, started, checked)

    def finish(self, request: Request) -> bytes:
        """Returns the reply of a request whose task is done."""
        resumed = perf_counter()
        reply, timings = self._seal(request, resumed)
        self._record_success(request, resumed, timings, len(reply))
        return reply

    def abandon(self, request: Request, why: errors.LodserveError) -> None:
        """Stops the work of a request whose answer is of no more use."""
        task, call = request.task, request.task.call
        if job := task.job:  # The scheduler does not time a task that is cancelled.
            call.queue_seconds = job.started - task.submitted
            call.compute_seconds = perf_counter() - job.started
        self._scheduler.cancel(task)
        progress = Progress(request.started, task)
        self._record_failure(why, task.stats, call, progress, request.exchange)

    def withdraw(self, request: Request) -> bool:
        """Takes back a request without counting it, unless its work has begun."""
        if is_waiting := self._scheduler.is_waiting(request.task):
            self._scheduler.cancel(request.task)
        return is_waiting

    def count_dropped(self, exchange: Exchange, frames: int) -> None:
        """Counts frames that were dropped for a newer one, under the target of `exchange`."""
        try:
            stats = self._stats.of(self._catalog.find(exchange.target_name()).signature.name)
        except errors.LodserveError:
            stats = self._stats.unknown
        stats.dropped_frames += frames

    async def _parse(self, conversion: Conversion, message: bytes, ticket: Ticket) -> float:
        """Returns when the parsing began, which counts as decoding."""
        call, unknown, began = ticket.call, self._stats.unknown, perf_counter()
        try:
            ticket.reserve(len(message))
            await conversion.parse(message, ticket.claim)
        except Exception as cause:
            raise self._record_failure(cause, unknown, call, Progress()) from None
        except asyncio.CancelledError:
            why = abandonment(call)
            unknown.requests[why.code] += 1
            self._report(call, unknown, Progress(), error=why)
            raise
        return began

    async def _render(self, conversion: Conversion, request: Request, ticket: Ticket) -> bytes:
        """Stands in for `finish`. The call succeeds only once its reply has been written."""
        task, exchange, resumed = request.task, request.exchange, perf_counter()
        sealed, timings = self._seal(request, resumed)
        ticket.hold(len(exchange.message) + len(sealed))
        began, progress = perf_counter(), Progress(request.started, task, resumed)
        try:
            reply = await conversion.render(sealed)
        except Exception as cause:
            raise self._record_failure(cause, task.stats, task.call, progress, exchange) from None
        except asyncio.CancelledError:
            self._record_failure(abandonment(task.call), task.stats, task.call, progress, exchange)
            raise
        timings = timings._replace(encode=timings.encode + perf_counter() - began)
        self._record_success(request, resumed, timings, len(reply))
        return reply

    def _seal(self, request: Request, resumed: float) -> tuple[bytes, Timings]:
        task = request.task
        call, stats, exchange = task.call, task.stats, request.exchange
        if task.error:
            progress = Progress(request.started, task)
            raise self._record_failure(task.take_error(), stats, call, progress, exchange) from None
        try:
            if preparation := request.preparation:
                exchange.step_seconds = call.step_seconds
                preparation.encode()
                self._repeats.learn(preparation)
            timings = Timings(
                request.checked - request.started,
                call.queue_seconds,
                call.compute_seconds,
                (task.submitted - request.checked) + (perf_counter() - resumed),
            )
            return exchange.seal(timings), timings
        except Exception as cause:
            progress = Progress(request.started, task, resumed)
            raise self._record_failure(cause, stats, call, progress, exchange) from None

    def _record_success(
        self, request: Request, resumed: float, timings: Timings, reply_size: int
    ) -> None:
        task = request.task
        task.stats.record_success(perf_counter() - request.started, timings)
        self._stats.sent_bytes += reply_size
        if self.observers:
            _adopt_id(task.call, request.exchange)
            self._report(task.call, task.stats, Progress(request.started, task, resumed), timings)

    def _take_turn(self, target: Target, exchange: Exchange, call: CallContext) -> Turn | None:
        session = exchange.session() or call.session
        turn = self.sessions.take_turn(target.signature.name, target.version, call, session)
        if turn:
            turn.on_release = partial(self._dispatch_soon, asyncio.get_running_loop())
        return turn

    def _dispatch_soon(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # A step may outlast the loop of a server that stops.
            loop.call_soon_threadsafe(self._scheduler.dispatch)

    def _record_failure(
        self,
        cause: Exception,
        stats: TargetStats,
        call: CallContext,
        progress: Progress,
        exchange: Exchange | None = None,
    ) -> errors.LodserveError:
        if exchange:
            _adopt_id(call, exchange)
        error = public_error(cause, call.id)
        stats.requests[error.code] += 1
        log_failure(call, stats.name, error, cause)
        self._report(call, stats, progress, error=error)
        return error if stats is self._stats.unknown else error.within(stats.name)

    def _report(
        self,
        call: CallContext,
        stats: TargetStats,
        progress: Progress,
        timings: Timings | None = None,
        error: errors.LodserveError | None = None,
    ) -> None:
        if self.observers:
            now = perf_counter()
            record = CallRecord(call, stats.name, now, progress.stages(call, now), timings, error)
            for observe in self.observers:
                observe(record)


def resolve(waiter: asyncio.Future[None]) -> None:
    """Wakes the task that awaits `waiter`, unless it has been woken or cancelled already."""
    if not waiter.done():
        waiter.set_result(None)


def abandonment(call: CallContext) -> errors.LodserveError:
    """Why a transport cancelled a call's handler, which gRPC does not say itself."""
    if (left := call.time_left()) is not None and left < _DEADLINE_SLACK_SECONDS:
        return errors.DeadlineExceededError("the deadline passed")
    return errors.CancelledError("the caller went away, or the server stopped")


def _adopt_id(call: CallContext, exchange: Exchange) -> None:
    with suppress(errors.LodserveError):  # The message may be malformed.
        call.rename(exchange.request_id())


def public_error(cause: Exception, call_id: str) -> errors.LodserveError:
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
