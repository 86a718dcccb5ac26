"""What the log says about a call."""

import logging
import secrets
from collections.abc import Callable, Iterable
from typing import TypeAlias

from lodserve_proto.codec import Timings
from lodserve_proto.errors import InternalError, LodserveError
from lodserve_server.logs import fields

log = logging.getLogger(__name__)

# Fetches a call's metadata, which takes too long to do for calls that are not logged.
Metadata: TypeAlias = Callable[[], Iterable[tuple[str, str | bytes]] | None]

_LONGEST_ID = 64
_LONGEST_ERROR = 500


def request_id(metadata: Metadata) -> str:
    """The caller's own id, cut and escaped, or else a new one."""
    for key, value in metadata() or ():
        if key == "x-request-id" and value:
            return ascii(value[:_LONGEST_ID])[1:-1][:_LONGEST_ID]
    return secrets.token_hex(8)


def log_success(metadata: Metadata, target: str, timings: Timings) -> None:
    stages = {f"{stage}_seconds": round(spent, 6) for stage, spent in timings._asdict().items()}
    facts = fields(request_id=request_id(metadata), target=target, code="OK", **stages)
    log.debug("call succeeded", extra=facts)


def log_failure(call_id: str, target: str, error: LodserveError, cause: BaseException) -> None:
    internal = isinstance(error, InternalError)
    log.log(
        logging.ERROR if internal else logging.WARNING,
        "call failed",
        exc_info=cause if internal else None,
        extra=fields(
            request_id=call_id, target=target, code=error.code, error=str(error)[:_LONGEST_ERROR]
        ),
    )
