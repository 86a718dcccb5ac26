"""`lodserve status --watch`: redrawn on a terminal, appended on a pipe."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any

from rich.live import Live
from rich.text import Text

from lodserve import (
    CancelledError,
    Client,
    DeadlineExceededError,
    OverloadedError,
    UnavailableError,
)
from lodserve_proto.v1.inference_pb2 import StatusResponse
from lodserve_server.cli.activity import activity, percentile_cells
from lodserve_server.cli.terminal import duration, escaped, print_json, print_lines, table_lines
from lodserve_server.transports.documents import PERCENTILES

_BAR_WIDTH = 20

_Frame = tuple[dict[str, Any], list[str]]  # The same facts, as JSON and as text.


def watch(client: Client, interval: float, count: int | None, as_json: bool) -> None:
    frames = islice(_frames(client, interval), count)
    with suppress(KeyboardInterrupt):
        if as_json:
            for document, _ in frames:
                print_json(document, indent=None)
        elif count or not sys.stdout.isatty():
            for _, lines in frames:
                print_lines([*lines, ""])
        else:
            with Live(Text(), screen=True, auto_refresh=False, redirect_stdout=False) as live:
                for _, lines in frames:
                    live.update(Text("\n".join(map(escaped, lines))), refresh=True)


def _frames(client: Client, interval: float) -> Iterator[_Frame]:
    before = None
    while True:
        now = datetime.now().astimezone()
        document: dict[str, Any] = {"time": now.isoformat(timespec="milliseconds")}
        try:
            state = client.status()
        except (UnavailableError, OverloadedError, DeadlineExceededError, CancelledError) as error:
            before = None
            document |= {"reachable": False, "error": str(error)}
            yield document, [f"{now:%X}  Waiting for the server: {error}"]
        else:
            document |= {"reachable": True, **activity(before, state)}
            before = state
            yield document, _lines(now, state, document)
        time.sleep(interval)


def _lines(now: datetime, state: StatusResponse, seen: dict[str, Any]) -> list[str]:
    span = (
        "since the start" if seen["since_start"] else f"last {duration(seen['interval_seconds'])}"
    )
    workers = [
        [
            worker["name"],
            worker["cpu"],
            "yes" if worker["pinned"] else "no",
            f"{worker['busy_share']:4.0%} {_bar(worker['busy_share'])}",
        ]
        for worker in seen["workers"]
    ]
    # Active targets come first, as a screen may not hold them all.
    targets = [
        [
            target["target"],
            f"{target['ok_per_second']:.1f}",
            *percentile_cells(target["latency_seconds"], state.duration_bounds_seconds),
            ", ".join(f"{n:.1f} {code}" for code, n in target["failed_per_second"].items()) or 0,
        ]
        for target in sorted(
            seen["targets"], key=lambda t: not (t["ok_per_second"] or t["failed_per_second"])
        )
    ]
    return [
        f"{now:%X}  lodserve {state.version} ({state.isa}), up for "
        f"{duration(state.uptime_seconds)}; {span}",
        f"{state.in_flight} in flight, {state.queue_depth} queued",
        "",
        *table_lines(["Worker", "CPU", "Pinned", "Busy"], workers),
        "",
        *(
            table_lines(["Target", "OK/s", *PERCENTILES, "Failed/s"], targets)
            if targets
            else ["No calls yet."]
        ),
    ]


def _bar(share: float) -> str:
    return ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
