"""Measures what callers get of a server beside an unpaced stream, and fails if it is unfair.

The pipeline is a real model that takes a set time. Each caller is a process of its own.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lodserve import Client, LodserveError
from support.pipelines import many_products, write_pipeline
from support.server import Server

FRAMES_PER_SECOND = 15
LEAST_KEPT = 0.95
MOST_SERVICE_TIMES = 3
MOST_DIFFERENCE = 0.1
DEADLINE = 2.0
START_SECONDS = 4  # For the callers to start and connect.

FRAME = {"X": np.zeros((128, 128), np.float32)}
MODEL = """
inputs.X = { type = "float32", shape = [-1, -1] }
steps.model = { model = "model.onnx", input = "X", max_batch = 128 }
steps.one = { op = "crop", X = "model", shape = [1, 1], offsets = [0, 0] }
outputs.Out = "one"
"""
NO_OP = """
inputs.X = "float32"
steps.same = { op = "reshape", X = "X", shape = [-1] }
outputs.Out = "same"
"""


def until(end, frames):
    return itertools.takewhile(lambda _: time.time() < end, frames)


def unpaced(address, start, end, streams=1):
    """The compute time of each frame that was answered between `start` and `end`, by stream."""

    def stream(client):
        results = client.stream("model", until(end, itertools.repeat(FRAME)), timeout=None)
        return [r.timings.compute for r in results if r["Out"] and start < time.time() < end]

    with Client(address) as client, ThreadPoolExecutor(streams) as threads:
        return list(threads.map(stream, [client] * streams))


def unary(address, start, end, in_flight):
    """Like `unpaced`, for one connection with so many calls in flight."""

    def calls(client):
        results = (client.run("model", frame) for frame in until(end, itertools.repeat(FRAME)))
        return [r.timings.compute for r in results if start < time.time() < end]

    with Client(address) as client, ThreadPoolExecutor(in_flight) as threads:
        return [list(itertools.chain(*threads.map(calls, [client] * in_flight)))]


def camera(address, start, end):
    """The number of frames taken, and the age of each answer."""
    taken = []

    def frames():
        for due in np.arange(max(start, time.time()), end, 1 / FRAMES_PER_SECOND):
            time.sleep(max(due - time.time(), 0))
            taken.append(time.time())
            yield FRAME

    with Client(address) as client:
        results = client.stream("model", frames(), latest=True)
        ages = [time.time() - taken[r.index] for r in results if not r.dropped and r["Out"]]
    return len(taken), ages


def occasional(address, start, end):
    """The time of each small call, or None for one that failed."""
    times = []
    time.sleep(max(start - time.time(), 0))
    with Client(address, timeout=DEADLINE, retries=0) as client:
        for name in until(end, itertools.cycle(["softmax", "no_op"])):
            began = time.time()
            try:
                client.run(name, {"X": np.zeros(8, np.float32)})
                times.append(time.time() - began)
            except LodserveError:
                times.append(None)
            time.sleep(0.1)
    return times


def together(address, seconds, *callers):
    start = time.time() + START_SECONDS
    with ProcessPoolExecutor(len(callers), multiprocessing.get_context("spawn")) as processes:
        running = [processes.submit(f, address, start, start + seconds, *a) for f, *a in callers]
        return [each.result() for each in running]


def judge(address, seconds):
    """Prints each figure, and yields what went wrong."""
    (bulk,), (taken, ages), small = together(address, seconds, [unpaced], [camera], [occasional])
    service, kept = statistics.mean(bulk), len(ages) / taken
    median, worst = np.percentile(ages, [50, 100]) / service
    print(f"service time: {service * 1000:.1f} ms")
    print(f"camera: kept {kept:.1%}; age {median:.1f} service times, and {worst:.1f} at most")
    failed = small.count(None)
    slowest = max(filter(None, small), default=0) / service
    print(f"small calls: {failed} of {len(small)} failed; {slowest:.1f} service times at most")
    if kept < LEAST_KEPT or worst > MOST_SERVICE_TIMES:
        yield "the camera lost frames, or got them late"
    if failed:
        yield "small calls failed"

    for name, callers in {
        "3 streams, each on a connection": [[unpaced]] * 3,
        "a stream, 4 streams, 4 calls, 16 calls": [
            [unpaced],
            [unpaced, 4],
            [unary, 4],
            [unary, 16],
        ],
    }.items():
        connections = together(address, seconds, *callers)
        groups = [[sum(map(len, streams)) for streams in connections]]
        groups += [list(map(len, streams)) for streams in connections if len(streams) > 1]
        print(f"{name}: answers by connection, then by stream: {groups}")
        if any(min(group) < (1 - MOST_DIFFERENCE) * max(group) for group in groups):
            yield f"{name}: the shares differ by over {MOST_DIFFERENCE:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="of each of the three parts")
    parser.add_argument("--products", type=int, default=700, help="sets the model's time")
    parser.add_argument("--threads", choices=["throughput", "latency"], default="throughput")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        text = f'threads = "{options.threads}"{MODEL}'
        write_pipeline(Path(root, "model"), text, model_onnx=many_products(options.products))
        write_pipeline(Path(root, "no_op"), NO_OP)
        with Server("--pipelines", root) as server:
            sys.exit("\n".join(judge(server.address, options.seconds)) or None)


if __name__ == "__main__":
    main()
