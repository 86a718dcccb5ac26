"""Reloads that hang, and very many of them."""

import asyncio
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from lodserve import Client
from lodserve_server.calls import watcher
from lodserve_server.calls.catalog import Catalog
from lodserve_server.overload.working_memory import WorkingMemory
from support.pipelines import RESOURCES, scaling_model, write_pipeline
from support.server import PATIENCE_SECONDS, Server, wait_until

RELOADS = int(os.environ.get("LODSERVE_TEST_RELOADS", 50))

PIPELINE = """
threads = "latency"
inputs.X = { type = "float32", shape = [-1, 2] }
steps.model = { model = "model.onnx", input = "X" }
steps.f = { python = "steps.py:f", inputs.x = "model" }
outputs.Out = "f"
"""
# A version that was never freed would show as a megabyte.
CENSUS = """
import dataclasses, sys

WEIGHTS = b"x" * (1 << 20)

@dataclasses.dataclass
class Version:
    number: int = NUMBER

def f(x):
    return [Version().number, len(sys.modules)]
"""


def publish(folder, source):
    """In one piece."""
    (folder / ".steps.py").write_text(source)
    (folder / ".steps.py").replace(folder / "steps.py")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    for name in ("a", "b", "c"):
        write_pipeline(
            root / name, PIPELINE, model_onnx=scaling_model(1), steps_py="f = lambda x: [0]"
        )
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(
        "--pipelines", root, "--reload-interval", 0.002, "--log-level", "warning"
    ) as running:
        yield running
        assert running.stop() == 0


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


def answer(client, name):
    return client.run(name, {"X": [[1, 1]]})["Out"].data.tolist()


def test_reloads_leak_nothing(server, client, root):
    process = Path(f"/proc/{server.process.pid}")

    def reload(numbers):
        for number in numbers:
            publish(root / "a", CENSUS.replace("NUMBER", str(number)))
            wait_until(lambda number=number: answer(client, "a")[0] == number)
        resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        threads, files = (len(list((process / name).iterdir())) for name in ("task", "fd"))
        return resident, threads, files, answer(client, "a")[1]

    resident, threads, files, modules = reload(range(1, 21))
    after = reload(range(21, 21 + RELOADS))
    assert after[0] < 1.05 * resident
    assert after[1] <= threads + 8  # gRPC's pool grows for a while.
    assert after[2] <= files + 2  # A scan may be under way.
    assert after[3] == modules


def test_scans_that_overlap_loads_leave_no_more_threads(root, monkeypatch):
    scanners, scan = set(), watcher.Watcher._scan

    def slow_scan(self):
        scanners.add(threading.current_thread())
        time.sleep(0.02)
        return scan(self)

    async def load_while_scanning():
        watching = watcher.Watcher(
            root, RESOURCES, Catalog(), WorkingMemory(SimpleNamespace(size=1))
        )
        scans = [asyncio.create_task(watching.watch(0)) for _ in range(2)]
        while len([each for each in watching.states.values() if each.loaded_at]) < 3:
            await asyncio.sleep(0.01)
        for each in scans:
            each.cancel()

    monkeypatch.setattr(watcher.Watcher, "_scan", slow_scan)
    asyncio.run(asyncio.wait_for(load_while_scanning(), PATIENCE_SECONDS))
    assert len(scanners) == 1


def test_a_load_that_hangs_holds_up_nothing_else(server, client, root):
    def errors():
        return {each.name: each.error for each in client.status().pipelines}

    gate = root / "go"
    hang = (
        f"import os, time\ndef hang():\n while not os.path.exists({str(gate)!r}): time.sleep(.01)\n"
    )
    try:
        publish(root / "b", f"{hang}def f(x):\n hang()\n return [1]")
        wait_until(lambda: "still loading" in errors()["b"])
        assert answer(client, "b") == [0]
        publish(root / "c", "f = lambda x: [2]")
        wait_until(lambda: answer(client, "c") == [2])
        publish(root / "b", "f = lambda x: [3]")
        wait_until(lambda: answer(client, "b") == [3])
    finally:
        gate.touch()
    publish(root / "c", "f = lambda x: [4]")
    wait_until(lambda: answer(client, "c") == [4])
    assert (answer(client, "b"), errors()["b"]) == ([3], "")
