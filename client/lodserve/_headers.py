"""The headers that tie a call to its caller's own log and trace."""

import string
import sys
from urllib.parse import quote

from lodserve_proto.constants import LONGEST_REQUEST_ID, REQUEST_ID_KEY
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

Headers = tuple[tuple[str, str], ...]


def tracing_headers(request_id: object) -> Headers:
    # A program that has not imported OpenTelemetry has no current span.
    trace = _current_trace() if "opentelemetry.trace" in sys.modules else ()
    if request_id is None:
        return trace
    if not isinstance(request_id, str):
        raise InvalidArgumentError(f"request_id = {shown(request_id)}, but must be a string")
    # gRPC refuses a header with anything but printable ASCII.
    safe = quote(request_id[:LONGEST_REQUEST_ID], string.punctuation + " ", errors="replace")
    return (*trace, (REQUEST_ID_KEY, safe.strip()))


def _current_trace() -> Headers:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return tuple(headers.items())
