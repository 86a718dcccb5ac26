"""What lies between the clients and the request path: uploads, unread replies, open streams."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from time import monotonic

from lodserve_proto import errors
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.logs import fields
from lodserve_server.overload.memory import MemoryGauge, Pressure
from lodserve_server.overload.shedding import Shedding
from lodserve_server.transports.grpc.call_io import Context, Status, Wire, status_of
from lodserve_server.transports.grpc.internals import hang_up

log = logging.getLogger(__name__)

DROP_REASONS = ("slow_request", "unread_reply", "idle_stream", "memory")

# Uploads over loopback grow by tens of megabytes in this time.
_CHECK_SECONDS = 0.02
# While others are being refused, a slow client gets this share of its time.
_CROWDED_PATIENCE = 0.1
# After memory was short. A long queue would fill it again at once, for no more answers.
_SHORT_QUEUE_SECONDS = 2
_SECONDS_BETWEEN_REFUSAL_LINES = 10

_SHORT_OF_MEMORY = "the server is busy: uploads and calls fill its memory (--max-in-flight-size)"
_TOO_MANY = (
    "the server is busy: it has more calls than --max-queue, --max-in-flight-size or their "
    "deadlines allow"
)
# Built once: under overload, there are several refusals for each answer.
_FULL = status_of(errors.OverloadedError(_SHORT_OF_MEMORY))
_SHEDDING = status_of(errors.OverloadedError(_TOO_MANY))
_STOPPING = status_of(errors.UnavailableError("the server is stopping"))


class Traffic:
    """One timer watches every call, since a timer for each would slow small calls."""

    def __init__(self, path: RequestPath, gauge: MemoryGauge, stopping: asyncio.Event) -> None:
        self._settings = path.settings
        self._gauge = gauge
        self._stopping = stopping
        self._timer: asyncio.TimerHandle | None = None
        self._interrupting: dict[Wire, asyncio.Task[None]] = {}
        self._pressure = Pressure.NONE
        self._refused = 0
        self._next_refusal_line = 0.0
        self.path = path
        self.shedding = Shedding(path.admission)
        self.calls = 0  # Inference calls and streams, from their headers to their last byte.
        self.streams = 0
        self.dropped: Counter[str] = Counter(dict.fromkeys(DROP_REASONS, 0))
        # Who is being waited for, and since when.
        self.uploading: dict[Wire, float] = {}
        self.listening: dict[Wire, float] = {}
        self.sending: dict[Wire, float] = {}

    def admit_query(self) -> None:
        if self._timer is None:
            self._wake()

    def admit_watcher(self) -> None:
        self.admit_query()
        if self._pressure is Pressure.CRITICAL:
            raise errors.OverloadedError(_SHORT_OF_MEMORY)

    def refusal(self, context: Context, *, of_stream: bool = False) -> Status | None:
        """Why an inference call or stream must end now, before any of it is read."""
        if self._timer is None:
            self._wake()
        if self._stopping.is_set():
            return self._logged(_STOPPING)
        if self._pressure:
            return self._logged(_FULL)
        if self.shedding.refuses(context.time_remaining):
            return self._logged(_SHEDDING)
        if of_stream and self.streams >= (most := self._settings.max_streams):
            why = f"the server is busy: it has no room for another stream (--max-streams {most})"
            return self._logged(status_of(errors.OverloadedError(why)))
        return None

    async def drained(self) -> None:
        while self.calls:
            await asyncio.sleep(_CHECK_SECONDS)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def note_large_message(self) -> None:
        self._gauge.note_large_message()
        self._check()  # Joining it held the loop, while other uploads went on.

    def _check(self) -> None:
        admission = self.path.admission
        # Pressure ends the calls by refusing new ones, but a stream may never fall silent.
        quiet = self.calls == self.streams and not self.uploading
        self._pressure = self._gauge.read(
            quiet=quiet, streaming=bool(self.streams or self.listening)
        )
        if self._pressure:
            self.shedding.start(_SHORT_QUEUE_SECONDS)
        if self._pressure >= Pressure.SEVERE:
            self._cut_off()

        patience = self._settings.client_timeout
        if self._pressure or admission.bytes > admission.max_bytes / 2:
            patience *= _CROWDED_PATIENCE
        if slow := _waiting_longer(self.uploading, patience):
            message = f"the request did not arrive within {patience:g} s (--client-timeout)"
            self._drop(slow, "slow_request", errors.DeadlineExceededError(message))
        if stalled := _waiting_longer(self.sending, patience):
            self._hang_up(stalled, "unread_reply")
        if (most := self._settings.idle_timeout) and (
            idle := [w for w in _waiting_longer(self.listening, most) if not w.owes_replies]
        ):
            message = f"the stream was idle for {most:g} s (--idle-timeout)"
            self._drop(idle, "idle_stream", errors.DeadlineExceededError(message))

    def _logged(self, refusal: Status) -> Status:
        """A log record for each, even a suppressed one, would add much to a refusal's cost."""
        self._refused += 1
        if (now := monotonic()) >= self._next_refusal_line:
            self._next_refusal_line = now + _SECONDS_BETWEEN_REFUSAL_LINES
            code, why, _ = refusal
            facts = fields(code=code.name, error=why, total=self._refused)
            log.warning("refusing calls unread", extra=facts)
        return refusal

    def _wake(self) -> None:
        # A second reading tells that the first one is steady.
        self._gauge.read(quiet=True, streaming=False)
        self._tick()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._tick_if_needed)
        self._check()

    def _tick_if_needed(self) -> None:
        self._timer = None
        if self.calls or self.uploading or self.listening or self.sending:
            self._tick()

    def _cut_off(self) -> None:
        """Drops the newer half, as their sizes are unknown. Probes and streams go last."""
        wires = [wire for wire in self.uploading if not wire.is_query]
        if self._pressure is Pressure.CRITICAL and len(wires) <= 1:
            wires += [wire for wire in self.uploading if wire.is_query]
            wires += self.listening
        wires = wires[len(wires) // 2 :]
        self._drop(wires, "memory", errors.OverloadedError(_SHORT_OF_MEMORY))
        if stalled := [wire for wire in wires if wire in self.sending]:
            hang_up([wire.context.peer() for wire in stalled])

    def _drop(self, wires: Iterable[Wire], reason: str, error: errors.LodserveError) -> None:
        for wire in wires:
            if wire not in self._interrupting:
                self._record(wire, reason)
                self._interrupting[wire] = asyncio.create_task(self._interrupt(wire, error))

    async def _interrupt(self, wire: Wire, error: errors.LodserveError) -> None:
        try:
            await wire.interrupt_read(status_of(error))
        finally:
            del self._interrupting[wire]

    def _hang_up(self, wires: list[Wire], reason: str) -> None:
        for wire in wires:
            self._record(wire, reason)
            self.sending[wire] = math.inf  # On a Unix socket it stays, and counts only once.
        hang_up([wire.context.peer() for wire in wires])

    def _record(self, wire: Wire, reason: str) -> None:
        self.dropped[reason] += 1
        log.warning("dropped a client", extra=fields(peer=wire.context.peer(), reason=reason))


def _waiting_longer(waiting: Mapping[Wire, float], seconds: float) -> list[Wire]:
    cutoff = monotonic() - seconds
    return [wire for wire, since in waiting.items() if since < cutoff]
