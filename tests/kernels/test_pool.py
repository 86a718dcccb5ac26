import asyncio
import errno
import functools
import os
import threading
import time
import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lodserve_kernels import _native, run
from lodserve_kernels.pool import Pool
from lodserve_proto.errors import CancelledError, DeadlineExceededError

CPUS = sorted(os.sched_getaffinity(0))
PATIENCE = 60  # Seconds. Only a failing test waits this long.


def on_a_loop(test):
    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), PATIENCE))

    return wrapper


def unpinned(*classes):
    return closing(Pool([(CPUS[0], core_class) for core_class in classes], pin=False))


async def start(pool, work, *args, timeout=None):
    """Submits a job, and returns the task that waits for it."""
    task = asyncio.create_task(pool.run(work, args, timeout))
    await asyncio.sleep(0)
    return task


async def call(pool, function):
    results = []
    await pool.run(lambda: results.append(function()), (), None)
    return results[0]


async def occupy(pool):
    """Holds one worker until the returned task is cancelled or the pool closes."""
    running = threading.Event()
    task = await start(pool, run_until_stopped, running)
    assert running.wait(PATIENCE)
    return task


def run_until_stopped(running):
    running.set()
    for _ in range(PATIENCE * 1000):
        _native.stop_if_cancelled()
        time.sleep(0.001)


def copy(x):
    return run("crop", {"X": x}, {"offsets": [0, 1], "shape": [-1, -1]})["Out"].data


def busy_workers(pool):
    return [index for index, worker in enumerate(pool.workers()) if worker.busy_seconds > 0]


@on_a_loop
async def test_workers_are_named_and_pin_only_themselves():
    with closing(Pool([(cpu, 0) for cpu in CPUS], pin=True)) as pool:
        for index, (cpu, worker) in enumerate(zip(CPUS, pool.workers(), strict=True)):
            name = Path(f"/proc/self/task/{worker.thread_id}/comm").read_text().strip()
            assert name == worker.name == f"lodserve-w{index}"
            assert os.sched_getaffinity(worker.thread_id) == {cpu}
            assert (worker.pinned, worker.pin_error, worker.affinity) == (True, "", [cpu])
        assert sorted(os.sched_getaffinity(0)) == CPUS


@on_a_loop
async def test_an_unpinned_worker_keeps_the_whole_mask():
    with unpinned(0) as pool:
        [worker] = pool.workers()
        assert (worker.pinned, worker.pin_error, worker.affinity) == (False, "", CPUS)


@pytest.mark.parametrize("absent_cpu", [1023, 100_000, -1])
@on_a_loop
async def test_a_refused_pin_is_reported_and_the_worker_serves(absent_cpu):
    with closing(Pool([(absent_cpu, 0)], pin=True)) as pool:
        [worker] = pool.workers()
        assert (worker.pinned, worker.affinity) == (False, CPUS)
        assert worker.pin_error == os.strerror(errno.EINVAL)
        assert await call(pool, threading.get_native_id) == worker.thread_id


@on_a_loop
async def test_a_pool_needs_a_core():
    with pytest.raises(ValueError, match="at least one core"):
        Pool([], pin=False)


@on_a_loop
async def test_the_first_job_goes_to_the_fastest_class():
    for _ in range(20):
        with unpinned(1, 1, 0) as pool:
            assert await call(pool, threading.get_native_id) == pool.workers()[2].thread_id


@on_a_loop
async def test_queued_jobs_run_in_order():
    with unpinned(0) as pool:
        blocker, order = await occupy(pool), []
        tasks = [await start(pool, order.append, index) for index in range(50)]
        assert pool.queue_depth() == 50
        blocker.cancel()
        jobs = await asyncio.gather(*tasks)
        assert order == list(range(50))
        assert all(job.queue_seconds > 0 and job.compute_seconds > 0 for job in jobs)
        assert (pool.queue_depth(), pool.workers()[0].jobs) == (0, 51)


@on_a_loop
async def test_an_exception_reaches_the_caller_and_the_worker_carries_on():
    with unpinned(0) as pool:
        with pytest.raises(KeyError, match="absent"):
            await pool.run({}.pop, ("absent",), None)
        assert await call(pool, lambda: 7) == 7


@on_a_loop
async def test_a_finished_job_lets_go_of_its_arguments():
    with unpinned(0) as pool:
        argument = np.zeros(1)
        alive = weakref.ref(argument)
        await pool.run(len, (argument,), None)
        del argument
        assert alive() is None


@on_a_loop
async def test_a_kernel_runs_by_name():
    x, out = np.arange(10, dtype=np.int32), np.zeros(3, np.int32)
    with unpinned(0) as pool:
        await pool.run("crop", (out, x, [10], [4], [3], x.itemsize), None)
        with pytest.raises(ValueError, match="no kernel named corp"):
            await pool.run("corp", (), None)
    assert out.tolist() == [4, 5, 6]


@on_a_loop
async def test_a_small_kernel_called_on_a_worker_runs_there():
    with unpinned(0, 0) as pool:
        assert (await call(pool, lambda: copy([[1, 2, 3]]))).tolist() == [[2, 3]]
        assert sum(worker.jobs for worker in pool.workers()) == len(busy_workers(pool)) == 1


@on_a_loop
async def test_one_large_job_gets_help_but_never_from_another_class():
    x = np.random.default_rng(0).integers(0, 255, (2048, 4096), np.uint8)

    def copy_until_helped():
        # A helper that wakes after the last part is taken does nothing, so one copy may not do.
        for tries in range(2000):
            out = copy(x)
            if tries >= 10 and len(busy_workers(pool)) > 1:
                break
        return out

    with unpinned(1, 0, 1, 0) as pool:
        assert np.array_equal(await call(pool, copy_until_helped), x[:, 1:])
        assert busy_workers(pool) == [1, 3]
        assert sum(worker.jobs for worker in pool.workers()) == 1


@on_a_loop
async def test_splits_that_compete_for_workers_stay_correct():
    x = np.random.default_rng(0).integers(0, 255, (400, 4096), np.uint8)
    with unpinned(0, 0, 0, 0) as pool:

        async def caller(first):
            for _ in range(10):
                assert np.array_equal(await call(pool, lambda: copy(x[first:])), x[first:, 1:])

        await asyncio.gather(*map(caller, range(3)))


@on_a_loop
async def test_a_queued_job_past_its_deadline_never_runs():
    with unpinned(0) as pool:
        blocker, ran = await occupy(pool), []
        late = await start(pool, ran.append, "late", timeout=0.01)
        patient = await start(pool, ran.append, "patient", timeout=9.2e18)
        await asyncio.sleep(0.02)
        blocker.cancel()
        with pytest.raises(DeadlineExceededError):
            await late
        await patient
        assert ran == ["patient"]


@on_a_loop
async def test_a_running_job_stops_at_its_deadline():
    with unpinned(0) as pool, pytest.raises(DeadlineExceededError):
        await pool.run(run_until_stopped, (threading.Event(),), 0.05)


@on_a_loop
async def test_a_cancelled_job_leaves_the_queue_at_once():
    with unpinned(0) as pool:
        blocker, ran = await occupy(pool), []
        queued = await start(pool, ran.append, "cancelled")
        queued.cancel()
        await asyncio.wait([queued])
        assert pool.queue_depth() == 0
        blocker.cancel()
        await pool.run(ran.append, ("next",), None)
        assert ran == ["next"]


@on_a_loop
async def test_closing_cancels_running_and_queued_jobs():
    with unpinned(0) as pool:
        ran = []
        tasks = [await occupy(pool), await start(pool, ran.append, "queued")]
        pool.close()
        for task in tasks:
            with pytest.raises(CancelledError):
                await task
        with pytest.raises(CancelledError):
            await pool.run(ran.append, ("after",), None)
        assert ran == []


@on_a_loop
async def test_a_helper_runs_a_waiting_job_between_two_parts_and_then_comes_back():
    helping, submitted, done, events = threading.Event(), threading.Event(), threading.Event(), []

    def part(owner, index):
        if threading.get_ident() == owner:
            assert done.wait(PATIENCE)
            return
        helping.set()
        assert submitted.wait(PATIENCE)
        events.append("part")
        if events.count("part") == 3:
            done.set()

    def spread():
        _native.run_parts(4, functools.partial(part, threading.get_ident()))

    with unpinned(0, 0) as pool:
        long = await start(pool, spread)
        assert helping.wait(PATIENCE)
        short = await start(pool, events.append, "job")
        submitted.set()
        await asyncio.gather(long, short)
    assert events[:4] == ["part", "job", "part", "part"]
