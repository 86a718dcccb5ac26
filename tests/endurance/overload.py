"""Offers a capped server several times its capacity, in waves, and checks that it copes.

The server and the load get half of the CPUs each. Calls arrive at random times, whatever became of
earlier ones, and are never retried. Only a right answer within the deadline is useful.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import shutil
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException

import grpc
import numpy as np
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from endurance.senders import CALLERS, GrpcSender, HttpSender, Unanswered
from lodserve_kernels import run
from support.cgroups import memory_cap
from support.memory import peak_resident
from support.server import LODSERVE, PATIENCE_SECONDS, Server
from support.slow import slow_call

MIB = 1 << 20
DEADLINE = 2.0
LEAST_SHARE_OF_PEAK = 0.8
LONGEST_PROBE = 1.0
TURNS = 10
# Small calls at once, after each wave. They must fit in memory, and in half of the deadline.
BURSTS = {"mixed": 32, "light": 32, "heavy": 16, "large": 1}
SPAWN = multiprocessing.get_context("spawn")


@dataclass
class Kind:
    name: str
    share: float
    request: object
    answer: bytes = b""  # The reply, up to its timings.
    seconds: float = 0.0  # Alone on the server. It weighs the call, so that large ones count more.


def softmax_of(size):
    x = np.random.default_rng(0).normal(size=(int(size) // 4096, 1024)).astype(np.float32)
    return "softmax", {"X": x}, {}


def mix_around(boxes):
    return [
        ("matrix_nms", 0.85, slow_call(boxes)),
        ("softmax 2.7 MB", 0.13, softmax_of(2.7e6)),
        ("softmax 24 MB", 0.02, softmax_of(24e6)),
    ]


MIXES = {
    "mixed": mix_around(4000),
    "light": mix_around(2000),
    "heavy": mix_around(8000),
    "large": [("softmax 8 MB", 0.9, softmax_of(8e6)), ("softmax 60 MB", 0.1, softmax_of(60e6))],
}


class Load:
    def __init__(self, address, kinds=(), seed=0):
        self.sender = (HttpSender if address.startswith("http://") else GrpcSender)(address)
        self._random = random.Random(seed)
        self._deck = []
        self.kinds = list(kinds)

    async def learn(self, name, share, call):
        kind = Kind(name, share, self.sender.encode(call))
        times = []
        for _ in range(5):
            started = time.perf_counter()
            reply = await self.sender.send(0, kind.request, PATIENCE_SECONDS)
            times.append(time.perf_counter() - started)
        kind.answer, kind.seconds = self.sender.checked(reply, run(*call)), min(times)
        self.kinds.append(kind)

    def _draw(self):
        if not self._deck:
            self._deck = [kind for kind in self.kinds for _ in range(round(100 * kind.share))]
            self._random.shuffle(self._deck)
        return self._deck.pop()

    async def call(self, tally, end, kind=None):
        kind = kind or self._draw()
        try:
            reply = await self.sender.send(self._random.randrange(CALLERS), kind.request, DEADLINE)
        except Unanswered as why:
            tally[str(why)] += 1
            return
        tally["OK" if reply.startswith(kind.answer) else "wrong"] += 1
        if time.monotonic() <= end:
            tally["calls"] += 1
            tally["work"] += kind.seconds

    async def closed_loop(self, callers, seconds):
        tally, end = Counter(), time.monotonic() + seconds

        async def caller():
            while time.monotonic() < end:
                await self.call(tally, end)

        await asyncio.gather(*(caller() for _ in range(callers)))
        return tally

    async def burst(self, calls):
        tally = Counter()
        await asyncio.gather(*(self.call(tally, 0, self.kinds[0]) for _ in range(calls)))
        return tally

    async def open_loop(self, rate, seconds):
        tally, due = Counter(), time.monotonic()
        end = due + seconds
        async with asyncio.TaskGroup() as calls:
            while (due := due + self._random.expovariate(rate)) < end and time.monotonic() < end:
                await asyncio.sleep(due - time.monotonic())
                calls.create_task(self.call(tally, end))
                tally["offered"] += 1
        return tally


def offer(address, rate, seconds, together, kind, seed):
    """In a process for each kind. Copying a large request would hold up the other calls, so that
    it always came after a lull, and was let in more often than they."""

    async def send():
        load = Load(address, [kind], seed)
        await load.sender.connect()
        together.wait(timeout=60)
        tally = await load.open_loop(rate * kind.share, seconds)
        await load.sender.close()
        return tally

    return uvloop.run(send())


class Crowd:
    """Independent senders, one for each kind of call."""

    def __init__(self, address, kinds):
        self._address, self._kinds = address, kinds
        self._processes = ProcessPoolExecutor(len(kinds), SPAWN)
        self._manager = SPAWN.Manager()
        self._random = random.Random(0)

    def wave(self, rate, seconds):
        together = self._manager.Barrier(len(self._kinds))
        seeds = [self._random.random() for _ in self._kinds]
        send = partial(offer, self._address, rate, seconds, together)
        return sum(self._processes.map(send, self._kinds, seeds), Counter())


def probe(address, http_url, metrics_url, slowest, failures):
    """In a process of its own, so that the load's event loop does not delay it."""
    health = health_pb2_grpc.HealthStub(grpc.insecure_channel(address))

    def check():
        reply = health.Check(health_pb2.HealthCheckRequest(), timeout=10)
        assert reply.status == reply.SERVING
        if http_url:
            urllib.request.urlopen(f"{http_url}/v2/health/ready", timeout=10).close()

    def scrape():
        with urllib.request.urlopen(metrics_url, timeout=10) as response:
            response.read()

    while multiprocessing.parent_process().is_alive():
        for index, ask in enumerate((check, scrape)):
            started = time.perf_counter()
            try:
                ask()
            except (AssertionError, OSError, HTTPException, grpc.RpcError):
                failures.value += 1
            slowest[index] = max(slowest[index], time.perf_counter() - started)
        time.sleep(0.5)


async def waves(server, options, slowest):
    """Prints a row for each wave, and yields what went wrong."""
    address = server.http_url or server.address
    load, seconds = Load(address), options.seconds
    for kind in MIXES[options.mix]:
        await load.learn(*kind)
    trials = {callers: Counter() for callers in (1, 2, 4)}
    for _ in range(TURNS):  # Or the machine's drift would pick the callers, and a lower peak.
        for callers, trial in trials.items():
            trial += await load.closed_loop(callers, seconds / TURNS)
    callers = max(trials, key=lambda count: trials[count]["work"])
    print(f"peak: {trials[callers]['calls'] / seconds:.0f} calls/s, with {callers} callers")
    print("wave offered  calls   work  busy  late  health  metrics")
    crowd, totals, peaks = Crowd(address, load.kinds), Counter(), Counter()
    for wave in range(1, options.waves + 1):
        # Taken anew for each wave, as a machine's speed drifts.
        peak = await load.closed_loop(callers, seconds)
        slowest[:] = [0, 0]
        tally = crowd.wave(options.times * peak["calls"] / seconds, seconds)
        totals, peaks = totals + tally, peaks + peak
        print(f"{wave:4} {summary(tally, peak)} {slowest[0]:6.2f}s {slowest[1]:7.2f}s", flush=True)
        if surprises := tally.keys() - {"offered", "calls", "work", "OK", "busy", "late"}:
            yield f"wave {wave}: answers were {surprises}"
        if not min(slowest):
            yield f"wave {wave}: the probes did not run"
        if max(slowest) > LONGEST_PROBE:
            yield f"wave {wave}: a probe took {max(slowest):.2f} s"
        async for problem in recovery(load, options):
            yield f"wave {wave}: {problem}"
    print(f" all {summary(totals, peaks)}")
    if totals["offered"] < 0.95 * options.times * peaks["calls"]:
        yield f"this machine could not offer {options.times} times the capacity"
    if any(totals[key] < LEAST_SHARE_OF_PEAK * peaks[key] for key in ("calls", "work")):
        yield f"it kept less than {LEAST_SHARE_OF_PEAK:.0%} of its peak"

    # A flood is far more than the server can even refuse, which takes a sender faster than Python.
    # The server must outlive it and answer every probe, but here a probe may be slow.
    for size, in_flight in load.sender.FLOODS:
        name, request = f"flood of {size / 1e6:g} MB", load.sender.encode(softmax_of(size))
        slowest[:] = [0, 0]
        calls, shed = load.sender.flood(server, request, in_flight, seconds)
        print(f"{name}: {calls} calls, {shed} shed; probes {slowest[0]:.2f}s {slowest[1]:.2f}s")
        if shed <= 0 or not min(slowest):
            yield f"{name}: it did not fill the server, or the probes did not run"
        await asyncio.sleep(1)  # For the backlog to drain.
        async for problem in recovery(load, options):
            yield f"{name}: {problem}"
    await load.sender.close()


async def recovery(load, options):
    if (after := await load.closed_loop(1, 0.5)).keys() - {"calls", "work", "OK"}:
        yield f"it did not recover at once: {dict(after)}"
    if (burst := await load.burst(BURSTS[options.mix])).keys() - {"OK"}:
        yield f"it then refused a burst: {dict(burst)}"


def summary(tally, peak):
    return (
        f"{tally['offered'] / peak['calls']:6.1f}x {tally['calls'] / peak['calls']:6.0%} "
        f"{tally['work'] / peak['work']:6.0%} {tally['busy']:5} {tally['late']:5}"
    )


async def judge(server, options):
    slowest, failures = SPAWN.Array("d", 2), SPAWN.Value("i")
    prober = SPAWN.Process(
        target=probe, args=(server.address, server.http_url, server.metrics_url, slowest, failures)
    )
    prober.start()
    try:
        problems = [problem async for problem in waves(server, options, slowest)]
    finally:
        prober.kill()
    if server.process.poll() is not None:
        return [*problems, f"the server died with {server.process.returncode}"]
    print(f"peak memory: {peak_resident(server.process.pid) / MIB:.0f} of {options.cap} MiB")
    return problems + ([f"{failures.value} probes failed"] if failures.value else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mix", choices=[*MIXES, "models"], default="mixed")
    parser.add_argument("--transport", choices=["grpc", "http"], default="grpc")
    parser.add_argument("--minutes", type=float, default=10, help="of the mix `models`")
    parser.add_argument("--waves", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=10, help="of each wave")
    parser.add_argument("--times", type=float, default=4, help="the capacity to offer")
    parser.add_argument("--cap", type=int, default=512, help="the memory, in MiB")
    options = parser.parse_args()
    if options.mix == "models":
        if options.transport != "grpc":
            parser.error("the mix `models` calls only over gRPC")
        from endurance import model_mix  # Only this mix needs Pillow and ONNX Runtime.

        sys.exit("\n".join(model_mix.problems(options.cap, 60 * options.minutes)) or None)
    if not shutil.which("h2load"):
        sys.exit("h2load is missing: install nghttp2-client")

    cpus = sorted(os.sched_getaffinity(0))
    half = max(len(cpus) // 2, 1)
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cpus[-half:]))]
    os.sched_setaffinity(0, cpus[:half])
    flags = ["--http-port=0"] if options.transport == "http" else []
    with (
        memory_cap(options.cap * MIB) as capped,
        Server(*flags, command=[*capped, *pinned, *LODSERVE]) as server,
    ):
        problems = uvloop.run(judge(server, options))
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
