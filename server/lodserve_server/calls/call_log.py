"""What the log says about a call."""

import logging

from lodserve_proto.errors import InternalError, LodserveError
from lodserve_server.calls.call_record import CallRecord
from lodserve_server.context import CallContext
from lodserve_server.logs import fields

log = logging.getLogger(__name__)

LONGEST_ERROR = 500


def log_success(record: CallRecord) -> None:
    if not record.error:
        log.debug("call succeeded", extra=_times_of(record))


def log_if_slow(limit: float, record: CallRecord) -> None:
    if record.ended - record.call.arrived > limit:
        log.warning("slow call", extra=_times_of(record))


def log_failure(call: CallContext, target: str, error: LodserveError, cause: BaseException) -> None:
    internal = isinstance(error, InternalError)
    log.log(
        logging.ERROR if internal else logging.WARNING,
        "call failed",
        exc_info=cause if internal else None,
        extra=fields(
            request_id=call.id, target=target, code=error.code, error=str(error)[:LONGEST_ERROR]
        ),
    )


def _times_of(record: CallRecord) -> dict[str, object]:
    call = record.call
    # The worker of a call that was given up may still be adding to the steps.
    steps = {name: round(spent, 6) for name, spent in call.step_seconds.copy().items()}
    return fields(
        request_id=call.id,
        target=record.target,
        code=record.error.code if record.error else "OK",
        seconds=round(record.ended - call.arrived, 6),
        **{f"{name}_seconds": round(spent, 6) for name, spent in record.stage_seconds().items()},
        **({"steps": steps} if steps else {}),
    )
