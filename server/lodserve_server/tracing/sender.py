"""Builds and exports spans on a thread, so that no call waits for the collector."""

import logging
import threading
import time
from collections import deque

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from lodserve_server.calls.call_log import LONGEST_ERROR
from lodserve_server.calls.call_record import CallRecord
from lodserve_server.logs import fields
from lodserve_server.tracing.spans import EndedCall, SpanBuilder

log = logging.getLogger(__name__)

_MOST_WAITING_SPANS = 16384
# The exporter holds the GIL while it encodes a batch, so batches are small.
_BATCH_SPANS = 128
_GATHER_SECONDS = 0.2
_FLUSH_SECONDS = 0.5


class Sender:
    """The SDK's own batch processor would not do: its queue holds spans that are already built."""

    def __init__(self, exporter: SpanExporter, dropped: dict[str, int]) -> None:
        self._exporter = exporter
        self._dropped = dropped
        self._builder = SpanBuilder()
        self._waiting: deque[EndedCall] = deque()
        self._added = self._taken = 0  # These count spans, and each has one thread that writes it.
        self._is_failing = False
        self._closing = threading.Event()
        self._complaint = _LastMessage()
        exporter_log = logging.getLogger("opentelemetry.exporter")
        exporter_log.addHandler(self._complaint)
        exporter_log.propagate = False  # It would log every retry.
        self._thread = threading.Thread(target=self._run, name="lodserve-traces", daemon=True)
        self._thread.start()

    def add(self, record: CallRecord) -> None:
        if self._added - self._taken >= _MOST_WAITING_SPANS:
            self._dropped["queue_full"] += 1
            return
        call = EndedCall.of(record)
        self._added += call.span_count
        self._waiting.append(call)

    def close(self) -> None:
        """Gives the waiting calls a moment to be sent."""
        self._closing.set()
        self._thread.join(_FLUSH_SECONDS)
        if self._thread.is_alive():
            log.warning("stopping with traces unsent")
        self._waiting.clear()
        self._exporter.shutdown()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_GATHER_SECONDS)
            while self._waiting and self._send_batch():
                pass

    def _send_batch(self) -> bool:
        spans: list[ReadableSpan] = []
        calls = 0
        try:
            while self._waiting and len(spans) < _BATCH_SPANS:
                call = self._waiting.popleft()
                self._taken += call.span_count
                own = self._builder.spans_of(call)
                spans += own
                calls += bool(own)
                time.sleep(0)  # Otherwise the event loop would wait 5 ms for the GIL each time.
            if not spans:
                return True
            is_sent = self._exporter.export(spans) is SpanExportResult.SUCCESS
        except Exception as error:  # gRPC raises for a header that it cannot send.
            is_sent, self._complaint.text = False, f"{type(error).__name__}: {error}"
        if not is_sent:
            self._dropped["export_failed"] += calls
        self._log_change(is_sent)
        return is_sent

    def _log_change(self, is_sent: bool) -> None:
        if is_sent and self._is_failing:
            log.info("traces are sent again")
        elif not is_sent and not self._is_failing:
            error = self._complaint.text[:LONGEST_ERROR]
            log.warning("traces cannot be sent", extra=fields(error=error))
        self._is_failing, self._complaint.text = not is_sent, ""


class _LastMessage(logging.Handler):
    """An exporter tells why it failed only in its log."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()
