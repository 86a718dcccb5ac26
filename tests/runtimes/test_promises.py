"""Every runtime keeps to the core plan, rests, releases the GIL, and reads its files once."""

import ctypes
import os
import re
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from lodserve import Client
from support.runtimes import RUNTIMES, SAMPLES, run, threads_of
from support.server import Server

CPUS = sorted(os.sched_getaffinity(0))
MODES = ("throughput", "latency")
# Tiny images and a small result leave nearly all of a call's work to the model.
IMAGES = np.zeros((16, 8, 8, 3), np.uint8)
PIPELINE = """
format = 2
threads = "{mode}"
inputs.Image = "image"
outputs.Out = "best"

[steps.prepare]
op = "prepare_image"
Image = "Image"
{image}

[steps.model]
input = "prepare"
max_batch = 1  # After a large run, LiteRT gets new threads, whose past work cannot be seen.
{keys}

[steps.best]
op = "arg_max"
X = "model"
axis = 1
"""
ENOUGH_TICKS = 25
REST_SECONDS = 1

needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="a plan needs a CPU to leave out")


@contextmanager
def serving(root, workloads, runtimes, *flags):
    for runtime in runtimes:
        sample = SAMPLES[runtime]
        image = 'size = [240, 320]\nlayout = "NHWC"' if runtime == "litert" else "size = [352, 352]"
        for mode in MODES:
            folder = sample.copy_to(root / f"{runtime}-{mode}", workloads).parent
            text = PIPELINE.format(mode=mode, image=image, keys=sample.keys())
            (folder / "pipeline.toml").write_text(text)
    with Server("--pipelines", root, *flags) as server, Client(server.address) as client:
        yield server.process.pid, lambda name, n=None: client.run(name, {"Image": IMAGES[:n]})
        # A runtime's changes of affinity must not look like a new plan, which reloads pipelines.
        assert not re.search("pinned again|plan changed", server.output()), server.output()


@pytest.fixture(scope="module")
def one_core(workloads, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("one"), workloads, RUNTIMES, "--cores", CPUS[-1]) as made:
        yield made


@pytest.fixture(scope="module")
def two_cores(workloads, tmp_path_factory):
    cores = ",".join(map(str, CPUS[-2:]))
    with serving(tmp_path_factory.mktemp("two"), workloads, RUNTIMES, "--cores", cores) as made:
        yield made


def computing_threads(served, pipeline, share=1 / 8, images=None):
    """Those that take over this share of the server's CPU time while it runs the pipeline."""
    pid, call = served
    call(pipeline, images)
    before, spent = {tid: thread.ticks for tid, thread in threads_of(pid).items()}, {}
    while (total := sum(spent.values())) < ENOUGH_TICKS:
        call(pipeline, images)
        threads = threads_of(pid)
        spent = {tid: thread.ticks - before.get(tid, 0) for tid, thread in threads.items()}
    del spent[pid]  # The main thread serves gRPC, which the plan does not cover.
    return [threads[tid] for tid, ticks in spent.items() if ticks > total * share]


@needs_two_cpus
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_plan_of_one_core_keeps_the_work_on_it(one_core, runtime, mode):
    threads = computing_threads(one_core, f"{runtime}-{mode}")
    assert [thread.cpus for thread in threads] == [{CPUS[-1]}]


@needs_two_cpus
def test_work_beyond_the_plan_would_be_seen(workloads, tmp_path):
    with serving(tmp_path, workloads, ["onnxruntime"], "--cores", CPUS[-1], "--no-pin") as served:
        threads = computing_threads(served, "onnxruntime-latency")
    assert [thread.cpus for thread in threads] == [set(CPUS)]


@needs_two_cpus
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_in_throughput_mode_the_pinned_workers_compute(two_cores, runtime):
    threads = computing_threads(two_cores, f"{runtime}-throughput")
    assert threads
    assert all(thread.cpus in ({CPUS[-2]}, {CPUS[-1]}) for thread in threads), threads
    assert all(thread.name.startswith("lodserve") for thread in threads), threads


@needs_two_cpus
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_in_latency_mode_the_threads_have_all_planned_cores_and_no_other(two_cores, runtime):
    # On a busy machine, a runtime's further thread may get little of the work for a while.
    for _ in range(10):
        threads = computing_threads(two_cores, f"{runtime}-latency", share=0, images=1)
        # A runtime's threads inherit the name of the worker or the loader that starts them.
        threads = [thread for thread in threads if thread.name.startswith("lodserve")]
        assert all(thread.cpus <= set(CPUS[-2:]) for thread in threads), threads
        if any(len(thread.cpus) == 2 for thread in threads):
            return
    pytest.fail(f"no thread that computes may use both cores: {threads}")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_it_takes_under_one_percent_of_a_cpu_at_rest(two_cores, runtime):
    pid, call = two_cores
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    for mode in MODES:
        call(f"{runtime}-{mode}")
    # The server gives memory back once, soon after its last call. A spinning thread never stops.
    shares = []
    while len(shares) < 3 and min(shares, default=1) >= 0.01:
        before = time.clock_gettime(clock.value)
        time.sleep(REST_SECONDS)
        shares.append((time.clock_gettime(clock.value) - before) / REST_SECONDS)
    assert min(shares) < 0.01


def works_without_the_gil(work):
    """Tells whether another thread gets through most of `work` while this one holds the GIL."""
    work()
    started = time.thread_time()
    work()
    whole, done = time.thread_time() - started, threading.Event()

    def repeat():
        while not done.is_set():
            work()
            time.sleep(0.001)

    thread, interval = threading.Thread(target=repeat), sys.getswitchinterval()
    sys.setswitchinterval(100)  # The GIL then changes hands only when its holder releases it.
    thread.start()
    try:
        clock, sleep_with_gil = time.pthread_getcpuclockid(thread.ident), ctypes.PyDLL(None).usleep
        for _ in range(100):
            time.sleep(0.0005)
            before = time.clock_gettime(clock)
            sleep_with_gil(10_000 + round(4e6 * whole))  # A busy machine gives the thread less.
            if time.clock_gettime(clock) - before > whole / 2:
                return True
        return False
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_run_releases_the_gil(workloads, runtime):
    sample = SAMPLES[runtime]
    model, x = sample.open(workloads / sample.files[0]), sample.input()
    assert works_without_the_gil(lambda: run(model, x))


def test_work_that_holds_the_gil_would_be_seen():
    assert not works_without_the_gil(lambda: sum(range(200_000)))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_loaded_model_needs_its_files_no_more(workloads, tmp_path, name):
    sample, x = SAMPLES[name], SAMPLES[name].input()
    wanted = run(sample.open(workloads / sample.files[0]), x)
    model = sample.open(sample.copy_to(tmp_path, workloads))
    for damage in (lambda f, size: f.write(b"\x7f" * size), lambda f, size: f.truncate(0)):
        for path in tmp_path.iterdir():
            with path.open("r+b") as file:
                damage(file, path.stat().st_size)
        np.testing.assert_equal(run(model, x), wanted)
        model.release_memory({model.inputs[0].name: x})


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_later_run_leaves_earlier_results_alone(workloads, runtime):
    sample = SAMPLES[runtime]
    model = sample.open(workloads / sample.files[0])
    first = run(model, sample.input(1))
    kept = [result.copy() for result in first]
    assert not np.array_equal(run(model, sample.input(2))[0], kept[0])
    np.testing.assert_equal(first, kept)
