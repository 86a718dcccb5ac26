"""Several real servers, and a checked load to put on them."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np

from lodserve import AsyncClient, Client
from support.server import Server, wait_until

SMALL = np.arange(4, dtype=np.float32)
LARGE = np.arange(1 << 19, dtype=np.float32)  # Eight times gRPC's default retry buffer.


@contextmanager
def three_servers():
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        starting = [threads.submit(lambda: stack.enter_context(Server())) for _ in range(3)]
        yield [server.result() for server in starting]


def wait_for_calls(*servers):
    """Returns when each has answered several more calls."""
    for server in servers:

        def answered(server=server):
            return server.metric("lodserve_requests_total", code="OK")

        wanted = answered() + 10
        wait_until(lambda wanted=wanted: answered() >= wanted)


@contextmanager
def load(address):
    """Small and large calls from both clients. Raises on exit if one failed or was wrong."""
    done = threading.Event()

    def echo(x):
        return "crop", {"X": x}, {"offsets": [0], "shape": [len(x)]}

    def call(client, x):
        while not done.is_set():
            assert np.array_equal(client.run(*echo(x))["Out"].data, x)

    async def call_async(client, x):
        while not done.is_set():
            assert np.array_equal((await client.run(*echo(x)))["Out"].data, x)

    async def both_async():
        async with AsyncClient(address) as client:
            await asyncio.gather(call_async(client, SMALL), call_async(client, LARGE))

    with Client(address) as client, ThreadPoolExecutor() as threads:
        callers = [threads.submit(call, client, x) for x in (SMALL, LARGE)]
        callers.append(threads.submit(asyncio.run, both_async()))
        try:
            yield
        finally:
            done.set()
            for caller in callers:
                caller.result()


def kill_one_and_restart_another(address, servers):
    killed, restarted, steady = servers
    with load(address):
        wait_for_calls(*servers)
        killed.process.kill()
        assert restarted.stop() == 0
        with Server("--port", restarted.address.rpartition(":")[2]) as again:
            wait_for_calls(again, steady)
        wait_for_calls(steady)


def silence_one(address, servers):
    """A frozen process, like a box without power, neither answers nor hangs up."""
    with load(address):
        wait_for_calls(*servers)
        servers[0].process.send_signal(signal.SIGSTOP)
        wait_for_calls(*servers[1:])
