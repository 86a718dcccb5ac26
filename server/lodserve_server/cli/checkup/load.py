"""Loads a server with callers that each wait for a reply before they call again."""

import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from lodserve import Client, InternalError, LodserveError
from lodserve_server.cli.checkup.cases import Case, difference
from lodserve_server.cli.checkup.timing import summary

WRONG_REPLY = "WRONG_REPLY"

# A dead server fails a call at once, and would be called in a tight loop.
_PAUSE_AFTER_ERROR_SECONDS = 0.01
_PROGRESS_SECONDS = 0.2


def load(
    client: Client, case: Case, concurrency: int, seconds: float, tick: Callable[[float], None]
) -> dict[str, Any]:
    """Times the right replies: the first must match the case's answer, and the rest the first."""
    first = client.run(case.target, case.inputs, case.attrs)
    if case.answer and (problem := difference(first, case.answer)):
        raise InternalError(f"the server's {case.target} gave a wrong answer: {problem}")
    latencies = array("d")
    stop = threading.Event()

    def keep_calling() -> Counter[str]:
        errors: Counter[str] = Counter()
        while True:
            sent = time.perf_counter()
            try:
                reply = client.run(case.target, case.inputs, case.attrs)
                latency = time.perf_counter() - sent
                if difference(reply, first):
                    errors[WRONG_REPLY] += 1
                else:
                    latencies.append(latency)
            except LodserveError as error:
                errors[error.code] += 1
                stop.wait(_PAUSE_AFTER_ERROR_SECONDS)
            if stop.is_set() or time.perf_counter() >= start + seconds:
                return errors

    start = time.perf_counter()
    threads = ThreadPoolExecutor(concurrency)
    try:
        callers = [threads.submit(keep_calling) for _ in range(concurrency)]
        while wait(callers, _PROGRESS_SECONDS).not_done:
            tick(time.perf_counter() - start)
    finally:
        stop.set()
        # After Ctrl-C, closing the client ends the calls to a server that hangs.
        threads.shutdown(wait=False)
    elapsed = time.perf_counter() - start
    errors = sum((caller.result() for caller in callers), Counter[str]())
    return {
        "concurrency": concurrency,
        "seconds": elapsed,
        **summary(latencies, elapsed),
        "errors": dict(sorted(errors.items())),
    }
