"""Calls a second through a real server, beside a bare grpcio echo of the same request bytes.

The load generator shares the machine with the servers, and narrows the gap between them. Each
server's own CPU time a call does not include it.
"""

import asyncio
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import grpc

import lodserve_kernels
from bench import data, echo
from bench.row import OURS, Disagreement
from lodserve._messages import encode_request
from support.server import Server

ECHO = "grpcio echo"
TURN_SECONDS = 0.4

# A name, the shape of softmax's input, and the calls in flight.
LOADS = [
    ("round trip, 4 KB, 1 in flight", (1, 1000), 1),
    ("round trip, 4 KB, 16 in flight", (1, 1000), 16),
    ("round trip, 2.7 MB, 1 in flight", (675, 1000), 1),
]


def measure(loads, rounds):
    """The results of each load, and each server's resident memory before its first call."""
    with Server(env={"LODSERVE_ISA": lodserve_kernels.isa.current()}) as server, _echo() as floor:
        sides = {OURS: (server.process.pid, server.address), ECHO: floor}
        memory = {side: _resident_megabytes(pid) for side, (pid, _) in sides.items()}
        return [asyncio.run(_measure(sides, rounds, *load)) for load in loads], memory


@contextmanager
def _echo():
    command = [sys.executable, echo.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.pid, f"127.0.0.1:{int(process.stdout.readline())}"


async def _measure(sides, rounds, name, shape, in_flight):
    inputs = {"X": data.normal(*shape)}
    request = encode_request("softmax", inputs, None, None)
    answers = {OURS: lodserve_kernels.run("softmax", inputs)["Out"].data.tobytes(), ECHO: request}
    turns = {side: [] for side in sides}
    for _ in range(rounds):
        for side, (pid, address) in sides.items():
            async with grpc.aio.insecure_channel(address, echo.LIMITS) as channel:
                run = channel.unary_unary(f"/{echo.SERVICE}/Run")
                await _load(run, request, answers[side], in_flight, TURN_SECONDS / 4)
                start, spent = time.perf_counter(), _cpu_seconds(pid)
                calls = await _load(run, request, answers[side], in_flight, TURN_SECONDS)
                rate = calls / (time.perf_counter() - start)
                turns[side].append((rate, calls, _cpu_seconds(pid) - spent))
    result = {"name": name, "calls_per_second": {}, "cpu_microseconds": {}}
    for side, figures in turns.items():
        rates, calls, seconds = zip(*figures, strict=True)
        result["calls_per_second"][side] = max(rates)
        result["cpu_microseconds"][side] = sum(seconds) / sum(calls) * 1e6
    return result


async def _load(run, request, answer, in_flight, seconds):
    end = time.perf_counter() + seconds

    async def caller():
        calls = 0
        while time.perf_counter() < end:
            reply = await run(request, timeout=30)
            if not reply.startswith(answer, max(reply.find(answer[:32]), 0)):
                raise Disagreement("a reply does not hold the expected bytes")
            calls += 1
        return calls

    return sum(await asyncio.gather(*(caller() for _ in range(in_flight))))


def _cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _resident_megabytes(pid):
    kibibytes = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(kibibytes) * 1024 / 1e6
