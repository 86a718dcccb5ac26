"""The scheduler and the watcher in this process, where a test can order events and see memory."""

import asyncio
import gc
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from lodserve import Tensor
from lodserve_proto.tensor import as_tensors
from lodserve_server.calls.stats import CallStats
from lodserve_server.calls.watcher import Watcher
from lodserve_server.context import CallContext
from support.backend import backend
from support.pipelines import RESOURCES, write_pipeline
from support.server import PATIENCE_SECONDS

CALLS_F = """
inputs.X = { type = "float32", shape = [-1] }
steps.f = { python = "steps.py:f", inputs = { x = "X" } }
outputs.Out = "f"
"""


class Rig:
    def __init__(self, root, server):
        self.catalog, self.scheduler = server.catalog, server.scheduler
        self.watcher = Watcher(root, RESOURCES, self.catalog, server.memory)
        self._stats = CallStats()

    async def call(self, inputs, name="mine", context=None, **attrs):
        target = self.catalog.find(name)
        plan = target.plan(as_tensors(inputs), attrs)
        task = target.task_type(plan.work, (), context or CallContext(), self._stats.of(name))
        done = asyncio.Event()
        self.scheduler.submit(task, done.set)
        try:
            await done.wait()
        except asyncio.CancelledError:
            self.scheduler.cancel(task)
            raise
        if task.error:
            raise task.take_error()
        return plan.results(())["Out"].data.tolist()

    def globals(self):
        return self.catalog.find("mine").plan.__self__.steps["f"]._function.__globals__


def play(root, scenario):
    """With one worker, and no collector to hide a reference cycle."""

    async def main():
        with backend() as server:
            rig = Rig(root, server)
            await rig.watcher.load_all()
            async with asyncio.timeout(PATIENCE_SECONDS / 6):
                await scenario(rig)

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_an_abandoned_step_keeps_its_core_and_then_frees_its_request(tmp_path):
    steps = """
        def f(x):
            if x.data[0]:
                hold(x)
                raise RuntimeError
            return x
    """
    write_pipeline(tmp_path / "mine", CALLS_F, steps_py=steps)
    held, release = [], threading.Event()

    def hold(x):
        held.append(weakref.ref(x.data))
        release.wait(PATIENCE_SECONDS / 6)

    async def scenario(rig):
        rig.globals()["hold"] = hold
        first = asyncio.create_task(rig.call({"X": [1]}))
        await until(lambda: held)
        second = asyncio.create_task(rig.call({"X": [0]}))
        first.cancel()
        del first
        await asyncio.sleep(0.05)
        waiting = rig.scheduler.queue_depth()
        release.set()
        assert (waiting, await second) == (1, [0])
        await until(lambda: held[0]() is None)

    play(tmp_path, scenario)


def test_a_batch_takes_turns_among_callers_and_times_each_call(tmp_path):
    steps = "seen = []\ndef f(x):\n    seen.append(x.data.tolist())\n    return x"
    batching = "batching = { max_size = 4, max_wait_ms = 0 }"
    write_pipeline(tmp_path / "mine", batching + CALLS_F, steps_py=steps)

    async def scenario(rig):
        seen, late = rig.globals()["seen"], CallContext("late")
        seen.clear()
        calls = [rig.call({"X": [1]}, context=CallContext("bulk")) for _ in range(16)]
        await asyncio.gather(*calls, rig.call({"X": [2]}, context=late))
        assert seen[:2] == [[1, 1, 1, 1], [2, 1, 1, 1]]
        assert 0 < late.step_seconds["f"] < late.compute_seconds

    play(tmp_path, scenario)


def test_requests_that_choose_the_batchs_axis_are_not_joined(tmp_path):
    text = """
        batching.max_size = 2
        inputs.X = { type = "float32", shape = [-1, 2] }
        attrs.axis = -1
        steps.soft = { op = "softmax", X = "X", axis = "$axis" }
        outputs.Out = "soft"
    """
    write_pipeline(tmp_path / "mine", text)

    async def scenario(rig):
        calls = [rig.call({"X": [[value, 0]]}, axis=0) for value in (1, 2)]
        assert await asyncio.gather(*calls) == [[[1, 1]]] * 2

    play(tmp_path, scenario)


def test_one_requests_spare_rows_never_meet_anothers(tmp_path):
    text = """
        batching.max_size = 2
        inputs.X = { type = "float32", shape = [-1], lod_levels = 1 }
        inputs.Y = { type = "float32", shape = [-1], lod_levels = 1 }
        steps.f = { python = "steps.py:f", inputs = { x = "X", y = "Y" } }
        outputs.Out = "f"
    """
    steps = "from lodserve import Tensor\ndef f(x, y): return Tensor(x.data + y.data, x.lod)"
    write_pipeline(tmp_path / "mine", text, steps_py=steps)

    def request(x, y):
        return {"X": Tensor.from_sequences([x]), "Y": Tensor.from_sequences([y])}

    async def scenario(rig):
        calls = rig.call(request([0, 0], [1])), rig.call(request([0], [7, 7]))
        assert (await asyncio.gather(*calls, return_exceptions=True))[0] == [1, 1]

    play(tmp_path, scenario)


def test_the_watcher_outlives_any_failure_and_frees_old_versions(tmp_path, monkeypatch):
    folder = write_pipeline(tmp_path / "mine", CALLS_F, steps_py="def f(x): return x")

    def fail_once():
        monkeypatch.undo()
        raise RuntimeError

    async def scenario(rig):
        old = weakref.ref(rig.globals().setdefault("weights", np.zeros(1)))
        monkeypatch.setattr(rig.watcher, "_scan", fail_once)
        watching = asyncio.create_task(rig.watcher.watch(0.005))
        for source, error in [
            ("raise BaseException('early')", "early"),
            ("def f(x): raise BaseException('late')", "late"),
        ]:
            (folder / "steps.py").write_text(source)
            await until(lambda error=error: error in rig.watcher.states["mine"].error)
        (folder / "steps.py").write_text("def f(x): return -x.data")
        await until(lambda: old() is None)
        assert await rig.call({"X": [1]}) == [-1]
        watching.cancel()

    play(tmp_path, scenario)


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("import os; open(os.path.abspath(__file__) + '.gone')", "'mine/steps.py.gone'"),
        ("open('/no/such/folder/key.pem')", "'key.pem'"),
        ("raise ValueError('caf\\udce9')", "caf?"),
    ],
)
def test_a_loading_error_is_fit_for_clients(tmp_path, monkeypatch, caplog, source, ending):
    # A parallel run cannot pass on a captured log that holds a lone surrogate.
    caplog.set_level("CRITICAL", logger="lodserve_server")
    write_pipeline(tmp_path / "ne" / "mine", CALLS_F, steps_py=source)
    monkeypatch.chdir(tmp_path)

    async def scenario(rig):
        error = rig.watcher.states["mine"].error
        assert error.startswith("mine/pipeline.toml: step f: ")
        assert error.endswith(ending)

    play(Path("ne"), scenario)
