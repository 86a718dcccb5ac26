"""Servers at rest, and lodserve beside a busy neighbour."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from bench.serving import generators, loads, targets
from bench.serving.servers import lodserve, running
from bench.turns import turns

SETTLE_SECONDS, IDLE_SECONDS = 1, 5
# Enough calls for a 99th percentile, in each turn.
PINNING = loads.Load("pinning", "throughput", loads.photo())
PINNING_CALLS = 100
NEIGHBOUR = "import signal\nsignal.alarm(120)\nwhile True: pass"


def idle(set_ups, rounds):
    """With only softmax to serve. They start one at a time, and the last of each rest together."""
    ready = defaultdict(list)
    for side in turns(set_ups, rounds - 1):
        with running(set_ups[side]) as server:
            ready[side].append(server.ready_seconds)
    with ExitStack() as stack:
        servers = {side: stack.enter_context(running(set_up)) for side, set_up in set_ups.items()}
        time.sleep(SETTLE_SECONDS)
        spent = {side: server.cpu_seconds() for side, server in servers.items()}
        time.sleep(IDLE_SECONDS)
        return [
            {
                "name": side,
                "cpu_percent": (server.cpu_seconds() - spent[side]) / IDLE_SECONDS * 100,
                "processes": len(server.processes()),
                "resident_megabytes": server.megabytes("rss"),
                "proportional_megabytes": server.megabytes("pss"),
                "ready_seconds": float(np.median([*ready[side], server.ready_seconds])),
            }
            for side, server in servers.items()
        ]


def pinning(rounds):
    """Percentiles over all the calls of `detect`, one at a time, alone and beside a neighbour."""
    generators.need_h2load()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        targets.install(folder / PINNING.model)
        servers = {
            side: stack.enter_context(running(partial(lodserve, flags=flags), folder))
            for side, flags in {"pinned": [], "--no-pin": ["--no-pin"]}.items()
        }
        sides = loads.checked_sides(PINNING, servers)
        for run in sides.values():
            run(10)
        times = {(side, busy): [] for busy in (0, 1) for side in sides}
        for side, busy in turns(times, rounds):
            with _neighbours(busy), tempfile.NamedTemporaryFile() as log:
                sides[side](PINNING_CALLS, [f"--log-file={log.name}"])
                times[side, busy].extend(np.loadtxt(log.name, usecols=2) / 1000)
    return [
        {"name": side, "neighbours": busy, "calls": len(taken)}
        | {f"p{rank}_milliseconds": np.percentile(taken, rank) for rank in (50, 99)}
        for (side, busy), taken in times.items()
    ]


@contextmanager
def _neighbours(count):
    """Each spins on whichever core the system gives it, and ends by itself if we cannot end it."""
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", NEIGHBOUR]))
            stack.callback(process.kill)
        yield
