"""What the log says about a call."""

import logging

from lodserve_proto.codec import Timings
from lodserve_proto.errors import InternalError, LodserveError
from lodserve_server.context import CallContext
from lodserve_server.logs import fields

log = logging.getLogger(__name__)

_LONGEST_ERROR = 500


def log_success(call: CallContext, target: str, timings: Timings) -> None:
    stages = {f"{stage}_seconds": round(spent, 6) for stage, spent in timings._asdict().items()}
    facts = fields(request_id=call.id, target=target, code="OK", **stages)
    log.debug("call succeeded", extra=facts)


def log_failure(call: CallContext, target: str, error: LodserveError, cause: BaseException) -> None:
    internal = isinstance(error, InternalError)
    log.log(
        logging.ERROR if internal else logging.WARNING,
        "call failed",
        exc_info=cause if internal else None,
        extra=fields(
            request_id=call.id, target=target, code=error.code, error=str(error)[:_LONGEST_ERROR]
        ),
    )
