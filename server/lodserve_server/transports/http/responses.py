"""What a route answers with, and an error as a status and JSON."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from lodserve_proto import errors

JSON = "application/json"


class Response(NamedTuple):
    body: bytes
    content_type: str = JSON
    headers: Mapping[str, str] = {}
    status: int = 200


class ForbiddenError(errors.LodserveError):
    """The request comes from a web page that may not use this server."""

    code = "PERMISSION_DENIED"


class WrongMethodError(errors.LodserveError):
    """The path exists, but only for the methods in `allowed`."""

    code = "UNIMPLEMENTED"

    def __init__(self, message: str, allowed: str) -> None:
        super().__init__(message)
        self.allowed = allowed


_STATUSES = {
    errors.InvalidArgumentError: 400,
    errors.CancelledError: 400,
    errors.UnauthenticatedError: 401,
    ForbiddenError: 403,
    errors.NotFoundError: 404,
    WrongMethodError: 405,
    errors.TooLargeError: 413,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}


def json_response(value: object, status: int = 200) -> Response:
    """For a small value, since the event loop writes it. It must hold no NaN or infinity."""
    return Response(json.dumps(value, allow_nan=False).encode(), status=status)


def error_response(error: errors.LodserveError, fields: Mapping[str, object]) -> Response:
    status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)
    headers = {}
    if isinstance(error, errors.OverloadedError):
        headers["Retry-After"] = "1"
    elif isinstance(error, errors.UnauthenticatedError):
        headers["WWW-Authenticate"] = 'Bearer realm="lodserve"'
    elif isinstance(error, WrongMethodError):
        headers["Allow"] = error.allowed
    body = json.dumps({**fields, "error": str(error), "code": error.code})
    return Response(f"{body}\n".encode(), JSON, headers, status)
