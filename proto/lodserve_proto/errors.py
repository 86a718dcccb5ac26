"""The one error tree. Each error owns the gRPC status code that carries it.

LodserveError
├── InvalidArgumentError
├── NotFoundError
├── TooLargeError
├── OverloadedError
├── DeadlineExceededError
├── UnavailableError
│   └── BrokenPipelineError
├── UnauthenticatedError
├── CancelledError
└── InternalError
"""

from typing import ClassVar, Self

# The trailing metadata key that tells errors of one status code apart.
REASON_KEY = "lodserve-reason"


class LodserveError(Exception):
    """The base of every error that lodserve raises."""

    code: ClassVar[str] = "UNKNOWN"
    reason: ClassVar[str] = ""

    def within(self, where: str) -> Self:
        """Puts the name of a target or a field in front of the message."""
        self.args = (f"{where}: {self}",)
        return self


class InvalidArgumentError(LodserveError):
    """The request breaks a rule. Sent again unchanged, it will fail again."""

    code = "INVALID_ARGUMENT"


class NotFoundError(LodserveError):
    """No target has that name."""

    code = "NOT_FOUND"


class TooLargeError(LodserveError):
    """The request or its result is past a limit. Do not retry it."""

    code = "RESOURCE_EXHAUSTED"
    reason = "too-large"


class OverloadedError(LodserveError):
    """The server is busy. Retry after a pause."""

    code = "RESOURCE_EXHAUSTED"
    reason = "overloaded"


class DeadlineExceededError(LodserveError):
    """The call ran out of time."""

    code = "DEADLINE_EXCEEDED"


class UnavailableError(LodserveError):
    """No server could be reached, it is stopping, or its pipeline failed to load."""

    code = "UNAVAILABLE"


class BrokenPipelineError(UnavailableError):
    """No version of the pipeline has loaded on this server. Clients raise the base class."""

    reason = "broken-pipeline"


class UnauthenticatedError(LodserveError):
    """The server did not accept the caller's credentials."""

    code = "UNAUTHENTICATED"


class CancelledError(LodserveError):
    """The caller gave up."""

    code = "CANCELLED"


class InternalError(LodserveError):
    """The server failed through no fault of the request. Its log has the details."""

    code = "INTERNAL"
