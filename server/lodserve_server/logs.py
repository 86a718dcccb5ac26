"""The log: one line per event, as text or JSON, at a rate that an SD card can bear."""

import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from datetime import UTC, datetime

from lodserve_server.output import write_in_background

# Each kind of event may log a burst, and earns one more line every so often.
BURST_LINES = 50
SECONDS_PER_LINE = 10


def fields(**values: object) -> dict[str, object]:
    """An event's facts, for the `extra` argument of a logger."""
    return {"fields": values}


@contextmanager
def logging_to_stderr(log_format: str, level: str) -> Iterator[None]:
    """Sets up the log. Enter it before importing gRPC, which reads its verbosity only once."""
    write_in_background(_log_dropped)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    if level != "debug":
        handler.addFilter(FloodFilter())
    # The libraries' own debug lines would bury ours.
    logging.basicConfig(level="ERROR" if level == "error" else "WARNING", handlers=[handler])
    logging.getLogger(__package__).setLevel(level.upper())
    logging.captureWarnings(True)
    # A failing handler would report its error to the redirected stderr, which calls it again.
    logging.raiseExceptions = False
    # gRPC's C core writes its own format straight to the file descriptor, at any rate: by default,
    # a line for each failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE" if log_format == "json" else "ERROR")
    with redirect_stderr(_StrayOutput()):
        yield


def _log_dropped(lines: int) -> None:
    always = logging.getLogger(__name__)
    always.setLevel(logging.WARNING)  # A gap in the log matters at every log level.
    always.warning("log lines dropped", extra=fields(lines=lines))


@dataclass
class _Allowance:
    updated: float
    lines: float = BURST_LINES
    suppressed: int = 0


class FloodFilter(logging.Filter):
    """Limits the rate of each logging statement and status code, so one flood hides no other."""

    def __init__(self) -> None:
        super().__init__()
        self._allowances: dict[object, _Allowance] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        facts = getattr(record, "fields", {})
        kind = (record.pathname, record.lineno, facts.get("code"))
        allowance = self._allowances.setdefault(kind, _Allowance(record.created))
        # A board without a battery sets its clock after it boots, in either direction.
        earned = max(record.created - allowance.updated, 0) / SECONDS_PER_LINE
        allowance.lines = min(allowance.lines + earned, BURST_LINES)
        allowance.updated = record.created
        if allowance.lines < 1:
            allowance.suppressed += 1
            return False
        allowance.lines -= 1
        if allowance.suppressed:
            record.fields = {**facts, "suppressed": allowance.suppressed}
            allowance.suppressed = 0
        return True


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.event(record), default=str)

    def event(self, record: logging.LogRecord) -> dict[str, object]:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        event = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        return event


class _TextFormatter(_JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        event = self.event(record)
        time, level, message = (str(event.pop(key)) for key in ("time", "level", "message"))
        message = message if message.isprintable() else json.dumps(message)
        pairs = (f"{key}={_quoted_if_needed(str(value))}" for key, value in event.items())
        return " ".join([time, level.upper(), message, *pairs])


def _quoted_if_needed(text: str) -> str:
    return text if re.fullmatch(r"[\w.:/()-]+", text, re.ASCII) else json.dumps(text)


class _StrayOutput(io.StringIO):
    """Logs what libraries print."""

    def write(self, text: str) -> int:
        if text.strip():
            logging.getLogger("stderr").warning("%s", text.rstrip())
        return len(text)

    def fileno(self) -> int:
        """A step may hand sys.stderr to a subprocess."""
        return 2
