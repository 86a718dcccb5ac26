"""A running server whose cores change. No real core goes offline: a folder stands in for sysfs."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from lodserve import Client
from lodserve_kernels import run
from lodserve_server.machine.cgroup import controller_folders
from lodserve_server.machine.kernel_files import read_text
from support.board import V2_MOUNT, make_cgroups, write
from support.pipelines import scaling_model, write_gate, write_pipeline
from support.server import Server, wait_until

CPUS = sorted(os.sched_getaffinity(0))[:2]
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")
FIRST, SECOND = CPUS[0], CPUS[-1]

LATENCY = """
threads = "latency"
inputs.X = { type = "float32", shape = [-1, 2] }
steps.model = { model = "model.onnx", input = "X" }
outputs.Out = "model"
"""


def command(root):
    """The real `lodserve` on two cores, looking often, with its kernel files under `root`."""
    script = f"""
import functools, os, pathlib
os.sched_setaffinity(0, {CPUS})
from lodserve_server.machine import core_keeper as keeper
keeper.POLL_SECONDS = 0.02
keeper.CoreKeeper.__init__.__kwdefaults__["root"] = pathlib.Path({str(root)!r})
import lodserve_server.__main__
"""
    return [sys.executable, "-c", script]


def threads_of(server):
    """Each thread's name and mask, as the kernel has them."""
    found = {}
    for task in Path(f"/proc/{server.process.pid}/task").iterdir():
        with suppress(OSError):
            name = (task / "comm").read_text().strip()
            found[int(task.name)] = name, os.sched_getaffinity(int(task.name))
    return found


def set_every_mask(server, cpus):
    """As a cpuset does."""
    for thread in threads_of(server):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cpus)


def wait_for_workers(server, client, *cpus):
    want = {f"lodserve-w{index}": {cpu} for index, cpu in enumerate(cpus)}

    def holds():
        real = {name: mask for name, mask in threads_of(server).values() if "lodserve-w" in name}
        told = {each.name: {each.cpu} for each in client.status().workers if each.pinned}
        return real == told == want

    wait_until(holds)


@contextmanager
def steady_calls(server):
    """Checks the answers of calls that are split across workers. None may fail."""
    x = np.random.default_rng(0).random((512, 512), np.float32)
    want, done = run("softmax", {"X": x})["Out"].data, Event()

    def call():
        with Client(server.address) as client:
            count = 0
            while not (count and done.wait(0.002)):
                assert np.array_equal(client.run("softmax", {"X": x})["Out"].data, want)
                count += 1
        return count

    before = server.metric("lodserve_requests_total", target="softmax")
    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(call) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
    calls = sum(caller.result() for caller in callers)
    # A retry by the client would show here.
    assert server.metric("lodserve_requests_total", target="softmax") - before == calls


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("board")
    make_cgroups(root, ["0::/"], [V2_MOUNT], {"cpu.max": "max 100000"})
    write_gate(root / "pipelines")
    write_pipeline(root / "pipelines/scale", LATENCY, model_onnx=scaling_model(2))
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = "--pipelines", root / "pipelines", "--reload-interval", 0
    with Server(*flags, command=command(root)) as running:
        yield running
        assert running.stop() == 0
        assert "Traceback" not in running.output()


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        yield connected


def test_the_plan_follows_the_mask_down_and_up(server, client):
    changes = server.metric("lodserve_core_plan_changes_total")
    with steady_calls(server):
        for cpus in ([SECOND], CPUS, [FIRST], CPUS):
            set_every_mask(server, cpus)
            wait_for_workers(server, client, *cpus)
            assert client.status().core_plan.allowed_cpus == cpus
            if len(cpus) == 1:
                assert server.metric("lodserve_core_plan_info", cpus=str(cpus[0])) == 1
    assert server.metric("lodserve_core_plan_changes_total") == changes + 4
    wait_until(lambda: f"core plan changed workers=1 cpus={SECOND} " in server.output())


def test_overwritten_masks_are_restored_under_the_same_plan(server, client):
    changes = server.metric("lodserve_core_plan_changes_total")
    set_every_mask(server, CPUS)
    wait_for_workers(server, client, *CPUS)
    wait_until(lambda: "workers pinned again" in server.output())
    assert server.metric("lodserve_core_plan_changes_total") == changes


def test_the_plan_follows_an_offline_core(server, client, root):
    folder = root / "sys/devices/system/cpu"
    write(folder, {f"cpu{FIRST}/online": 0, "online": SECOND})
    wait_for_workers(server, client, SECOND)
    write(folder, {f"cpu{FIRST}/online": 1, "online": f"{FIRST},{SECOND}"})
    wait_for_workers(server, client, *CPUS)


def set_quota(root, quota):
    write(root / "sys/fs/cgroup", {"cpu.max": f"{quota} 100000"})


def test_a_retiring_worker_finishes_and_the_pipelines_budget_follows(server, client, root):
    gates = root / "pipelines"
    with ThreadPoolExecutor() as threads:

        def call(number):
            return threads.submit(client.run, "gate", {"X": [number]})

        calls = [call(1), call(2)]
        wait_until(lambda: len(list(gates.glob("*.started"))) == 2)
        set_quota(root, 150_000)
        wait_until(lambda: client.status().core_plan.quota_cpus == 1.5)
        assert len(client.status().workers) == 2
        write(gates, {"1.go": "", "2.go": ""})
        wait_for_workers(server, client, FIRST)

        calls += [call(3), call(4)]
        wait_until(lambda: (now := client.status()).in_flight == 2 and now.queue_depth == 1)
        set_quota(root, "max")
        wait_until(lambda: len(list(gates.glob("*.started"))) == 4)
        write(gates, {"3.go": "", "4.go": ""})
    assert [each.result()["Out"].data for each in calls] == [1, 2, 3, 4]


def test_a_models_threads_follow_the_plan(server, client, root):
    def model_masks():
        return [mask for name, mask in threads_of(server).values() if name == "lodserve-model"]

    def loaded_at():
        return next(each.loaded_at for each in client.status().pipelines if each.name == "scale")

    # One thread beside the worker for each further core.
    for quota, masks in [(100_000, []), ("max", [set(CPUS)])]:
        before = loaded_at()
        set_quota(root, quota)
        wait_until(lambda before=before: loaded_at() != before)
        wait_until(lambda masks=masks: model_masks() == masks)
        assert client.run("scale", {"X": [[1, 2]]})["Out"].data.tolist() == [[2, 4]]


@contextmanager
def own_group(controller, file):
    """A new cgroup below that of this process."""
    parents = controller_folders(controller)
    if not parents:
        pytest.skip(f"no {controller} hierarchy is mounted")
    group = parents[0] / f"lodserve-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error.strerror}")
    try:
        if not (group / file).exists():
            pytest.skip(f"a new cgroup has no {file}")
        yield group
    finally:
        group.rmdir()


def test_a_list_of_cores_survives_a_real_cpuset_that_loses_it():
    with (
        own_group("cpuset", "cpuset.cpus") as group,
        Server("--cores", SECOND, command=command("/")) as server,
        Client(server.address) as client,
        steady_calls(server),
    ):
        if nodes := read_text(group.parent / "cpuset.mems"):
            (group / "cpuset.mems").write_text(nodes)
        (group / "cpuset.cpus").write_text(str(FIRST))
        (group / "cgroup.procs").write_text(str(server.process.pid))
        wait_for_workers(server, client, FIRST)
        assert f"none of the listed cores ({SECOND}) is left" in client.status().core_plan.reason
        (group / "cpuset.cpus").write_text(f"{FIRST},{SECOND}")
        wait_for_workers(server, client, SECOND)
