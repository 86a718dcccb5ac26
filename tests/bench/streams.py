"""Small calls on a stream beside one `run` at a time, and the age of results with `latest`."""

import asyncio
import itertools
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import data
from bench.row import Disagreement
from bench.tables import figure, milliseconds, print_table, ratio
from lodserve import AsyncClient, Client
from support.detect import PHOTOS, install_detect
from support.server import Server

SMALL = "stream, softmax of 4 KB"
LATEST = "stream, latest frame of detect"
CALLS = 1000
FRAMES = 200


def measure_small(wanted, rounds):
    return wanted(SMALL) and {SMALL: _small(math.ceil(rounds / 3))}


def measure_latest(wanted, rounds):
    return wanted(LATEST) and {LATEST: _latest(math.ceil(rounds / 3))}


def show(results):
    if SMALL in results:
        print("`softmax` on 4 KB: best calls a second.")
        print_table(
            ["client", "one `run` at a time", "on a stream", "speed-up"],
            [
                [
                    name,
                    figure(each["run"]),
                    figure(each["stream"]),
                    ratio(each["stream"] / each["run"]),
                ]
                for name, each in results[SMALL].items()
            ],
        )
    if ages := results.get(LATEST):
        print("The latest frame, offered twice what `detect` serves. Ages are in service times.")
        line = [figure(ages["served_per_second"]), milliseconds(ages["service_seconds"])]
        line += [f"{ages[key]:.2f}" for key in ("median", "p99", "most")]
        headings = ["served a second", "service ms", "median age", "p99", "most", "dropped"]
        print_table(headings, [[*line, f"{ages['dropped']:.0%}"]])


def _small(rounds):
    inputs = {"X": np.random.default_rng(0).random((1, 1000), np.float32)}
    frames = [inputs] * CALLS
    with Server() as server, Client(server.address) as client, asyncio.Runner() as runner:

        async def connect():
            return AsyncClient(server.address)

        async def runs():
            return [await awaited.run("softmax", frame) for frame in frames]

        async def stream():
            return [result async for result in awaited.stream("softmax", frames)]

        awaited = runner.run(connect())
        sides = {
            ("Client", "run"): lambda: [client.run("softmax", frame) for frame in frames],
            ("Client", "stream"): lambda: list(client.stream("softmax", frames)),
            ("AsyncClient", "run"): lambda: runner.run(_kept(runs(), kept := [])) or kept,
            ("AsyncClient", "stream"): lambda: runner.run(_kept(stream(), kept := [])) or kept,
        }
        answer = np.exp(inputs["X"]) / np.exp(inputs["X"]).sum()
        rates = {"Client": {}, "AsyncClient": {}}
        for _, ((kind, way), side) in itertools.product(range(rounds), sides.items()):
            rates[kind][way] = max(rates[kind].get(way, 0), _rate(side, CALLS, answer))
        runner.run(awaited.close())
    return rates


async def _kept(results, kept):
    """A Runner takes the repr of what its task returns, which is slow for many arrays."""
    kept += await results


def _latest(rounds):
    """A service time is the median time on a worker, while a plain stream keeps all busy."""
    inputs = {"Image": data.jpeg(PHOTOS[0])}
    with tempfile.TemporaryDirectory() as folder:
        install_detect(Path(folder), data.workloads())
        with Server("--pipelines", folder) as server, Client(server.address) as client:
            answer, served = client.run("detect", inputs)["Out"].data, []

            def saturate():
                served[:] = client.stream("detect", [inputs] * (FRAMES // 2))
                return served

            capacity = max(_rate(saturate, FRAMES // 2, answer) for _ in range(2))
            service = statistics.median(result.timings.compute for result in served)
            ages = [age for _ in range(rounds) for age in _ages(client, inputs, capacity, answer)]
    ages = np.array(ages) / service
    return {
        "served_per_second": capacity,
        "service_seconds": service,
        "median": np.median(ages),
        "p99": np.percentile(ages, 99),
        "most": ages.max(),
        "dropped": 1 - len(ages) / (rounds * FRAMES),
    }


def _ages(client, inputs, capacity, answer):
    """From the moment a frame is due, so that a source that is held back shows as age."""
    due = time.perf_counter() + 0.05 + np.arange(FRAMES) / (2 * capacity)

    def camera():
        for moment in due:
            time.sleep(max(0, moment - time.perf_counter()))
            yield inputs

    for result in client.stream("detect", camera(), latest=True):
        if not result.dropped:
            yield time.perf_counter() - due[result.index]
            _check(result, answer)


def _rate(side, calls, answer):
    start = time.perf_counter()
    results = side()
    seconds = time.perf_counter() - start
    if len(results) != calls:
        raise Disagreement(f"{len(results)} results for {calls} calls")
    for result in results:
        _check(result, answer)
    return calls / seconds


def _check(result, answer):
    if not np.allclose(result["Out"].data, answer, rtol=1e-4):
        raise Disagreement(f"a call gives {result['Out'].data}, not {answer}")
