"""Whose call a real server runs next. `make fairness` measures the shares under load."""

import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import lodserve
from lodserve import Client
from support.pipelines import write_gate, write_pipeline
from support.server import Server, wait_until

CPUS = sorted(os.sched_getaffinity(0))
STEP = """
inputs.X = "float32"
steps.f = { python = "steps.py:f", inputs.x = "X" }
outputs.Out = "f"
"""
# Answers with the number of calls that it has run.
COUNT = "import itertools\ncalls = itertools.count()\ndef f(x): return [next(calls)]"
SLEEP = "import time\ndef f(x):\n    time.sleep(float(x.data[0]))\n    return x"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("fair")
    write_gate(root)
    write_pipeline(root / "count", STEP, steps_py=COUNT)
    write_pipeline(root / "sleep", STEP, steps_py=SLEEP)
    write_pipeline(root / "whole", 'threads = "latency"' + STEP, steps_py=COUNT)
    batching = "batching = { max_size = 8, max_wait_ms = 300 }"
    write_pipeline(root / "batched", batching + STEP, steps_py="def f(x): return x")
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server("--pipelines", root, "--cores", CPUS[0], "--unix", root / ".socket") as running:
        yield running


def hold_worker(threads, client, root, number):
    """Returns a function that lets it go."""
    threads.submit(client.run, "gate", {"X": [number]})
    wait_until((root / f"{number}.started").exists)
    return (root / f"{number}.go").touch


def wait_for_queue(client, depth):
    wait_until(lambda: client.status().queue_depth == depth)


@pytest.mark.parametrize(("number", "way"), [(1, "tcp"), (2, "unix"), (3, "same connection")])
def test_a_call_passes_the_backlog_of_another_caller(server, root, number, way):
    address = f"unix:{root}/.socket" if way == "unix" else server.address
    frames = [{"X": [0]}] * 20
    with Client(address) as bulk, Client(address) as other, ThreadPoolExecutor(24) as threads:
        release = hold_worker(threads, bulk, root, number)
        if way == "same connection":
            other, backlog = bulk, threads.submit(list, bulk.stream("count", frames))
        else:
            calls = [threads.submit(bulk.run, "count", frame) for frame in frames]
            backlog = threads.submit(lambda: [call.result() for call in calls])
        wait_for_queue(bulk, 20)
        late = threads.submit(other.run, "count", frames[0])
        wait_for_queue(bulk, 21)
        release()
        turn = late.result()["Out"].data[0]
        assert sum(result["Out"].data[0] < turn for result in backlog.result()) <= 1


def test_only_the_callers_own_backlog_counts_against_its_deadline(server, root):
    with (
        Client(server.address, retries=0, timeout=None) as bulk,
        Client(server.address, retries=0) as other,
        ThreadPoolExecutor(128) as threads,
    ):
        bulk.run("sleep", {"X": [1]})  # The server now expects a call to take 0.1 s.
        release = hold_worker(threads, other, root, 4)
        for _ in range(100):
            threads.submit(bulk.run, "sleep", {"X": [0]})
        wait_for_queue(other, 100)
        try:
            with pytest.raises(lodserve.OverloadedError, match="would wait about"):
                bulk.run("sleep", {"X": [0]}, timeout=15)
            late = threads.submit(other.run, "sleep", {"X": [0]}, timeout=15)
            wait_until(lambda: late.done() or other.status().queue_depth == 101)
        finally:
            release()
        assert late.result()["Out"].data == 0


def test_a_latest_frame_waits_in_the_queue_and_is_dropped_there(server, root):
    def counted(name):
        return server.metric(name, target="count")

    frames = queue.SimpleQueue()
    with Client(server.address) as client, ThreadPoolExecutor() as threads:
        release = hold_worker(threads, client, root, 5)
        before = counted("lodserve_requests_total")
        results = threads.submit(list, client.stream("count", iter(frames.get, None), latest=True))
        for dropped in range(3):
            frames.put({"X": [0]})
            wait_until(lambda n=dropped: counted("lodserve_dropped_frames_total") == n)
            wait_for_queue(client, 1)
        frames.put(None)
        release()
        assert [result.dropped for result in results.result()] == [True, True, False]
        assert counted("lodserve_requests_total") == before + 1


def test_time_on_an_idle_server_is_no_debt(server, root):
    with (
        Client(server.address) as early,
        Client(server.address) as bulk,
        ThreadPoolExecutor() as threads,
    ):
        early.run("sleep", {"X": [0.5]})
        release = hold_worker(threads, bulk, root, 7)
        backlog = threads.submit(list, bulk.stream("count", [{"X": [0]}] * 20))
        wait_for_queue(bulk, 20)
        late = threads.submit(early.run, "count", {"X": [0]})
        wait_for_queue(bulk, 21)
        release()
        assert late.result()["Out"].data < backlog.result()[2]["Out"].data


def test_newer_frames_do_not_put_off_a_batch_for_ever(server):
    def frames():
        while not answered:
            yield {"X": [0]}
            time.sleep(0.002)

    answered = False
    with Client(server.address) as client:
        for result in client.stream("batched", frames(), latest=True):
            answered = answered or bool(result)
    assert answered


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")
def test_a_hung_step_holds_up_neither_a_latency_call_nor_those_behind_it(root):
    with (
        Server("--pipelines", root, "--cores", f"{CPUS[0]},{CPUS[1]}") as server,
        Client(server.address) as client,
        ThreadPoolExecutor() as threads,
    ):
        release = hold_worker(threads, client, root, 6)
        try:
            whole = threads.submit(client.run, "whole", {"X": [0]})
            wait_until(lambda: whole.done() or client.status().queue_depth)
            assert client.run("count", {"X": [0]})["Out"].data == 1
            assert whole.result()["Out"].data == 1
        finally:
            release()
