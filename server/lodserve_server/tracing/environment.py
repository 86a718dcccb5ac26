"""Starts tracing if the OTEL_* variables ask for it. Until then, OpenTelemetry is not imported."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.calls.call_record import Observer
from lodserve_server.calls.stats import CallStats
from lodserve_server.logs import fields
from lodserve_server.runtimes.extras import missing_extra

if TYPE_CHECKING:
    from lodserve_server.tracing.sender import Sender

log = logging.getLogger(__name__)

_EXPORTERS = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}


@contextmanager
def tracing(observers: list[Observer], stats: CallStats) -> Iterator[None]:
    """A mistake in the variables is only logged, since a box may set them for all its programs."""
    try:
        sender = _sender(stats) if _is_asked_for() else None
    except Exception as error:  # The SDK raises many kinds for a bad variable.
        log.warning(
            "OTEL_* variables ask for traces, but none will be sent", extra=fields(error=str(error))
        )
        sender = None
    if sender is None:
        yield
        return
    with closing(sender):
        observers.append(sender.add)
        yield


def _is_asked_for() -> bool:
    chosen = _variable("OTEL_TRACES_EXPORTER").lower()
    if chosen == "none" or _variable("OTEL_SDK_DISABLED").lower() == "true":
        return False
    if chosen and "otlp" not in map(str.strip, chosen.split(",")):
        raise InvalidArgumentError(
            f"OTEL_TRACES_EXPORTER is {shown(chosen)}, but must be otlp or none"
        )
    return bool(chosen or _otlp_variable("ENDPOINT"))


def _sender(stats: CallStats) -> "Sender":
    protocol = _otlp_variable("PROTOCOL").lower() or "http/protobuf"
    if protocol not in _EXPORTERS:
        raise InvalidArgumentError(
            f"the OTLP protocol is {shown(protocol)}, but must be {' or '.join(_EXPORTERS)}"
        )
    try:
        exporter = import_module(_EXPORTERS[protocol]).OTLPSpanExporter
    except ModuleNotFoundError:
        raise missing_extra("OpenTelemetry", "tracing") from None
    from lodserve_server.tracing.sender import Sender

    sender = Sender(exporter(), stats.dropped_traces)
    log.info("tracing", extra=fields(protocol=protocol))
    return sender


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
