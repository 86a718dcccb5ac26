"""The server's gate and request path in this process, where a test can order events."""

import asyncio
import os
from contextlib import closing, contextmanager
from types import SimpleNamespace

from lodserve_kernels.pool import Pool
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.calls.scheduler import Scheduler
from lodserve_server.calls.sessions import Sessions
from lodserve_server.calls.stats import CallStats
from lodserve_server.context import CallContext
from lodserve_server.overload.gate import Gate
from lodserve_server.overload.memory import MemoryGauge
from lodserve_server.overload.working_memory import WorkingMemory
from lodserve_server.settings import Settings


class Link:
    """A transport that holds one request."""

    def __init__(self, message=b"", caller="", timeout=None):
        self.call, self.peer, self._message = CallContext(caller, timeout), caller, message

    async def read(self):
        return self._message

    def after_reply(self, callback):
        asyncio.get_running_loop().call_soon(callback, None)


@contextmanager
def backend(workers=1, **flags):
    settings = Settings(**flags)
    memory = WorkingMemory(SimpleNamespace(size=workers))
    gauge = MemoryGauge(settings.max_in_flight_size, memory)
    with (
        closing(Pool([(min(os.sched_getaffinity(0)), 0)] * workers, pin=False)) as pool,
        closing(Gate(settings, pool, gauge, asyncio.Event(), print)) as gate,
    ):
        catalog, scheduler = Catalog(), Scheduler(pool, memory)
        path = RequestPath(
            catalog, gate, scheduler, CallStats(), settings.limits, Sessions(settings)
        )
        yield SimpleNamespace(**locals())
