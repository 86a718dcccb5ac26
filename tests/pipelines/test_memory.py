"""Working memory is reserved: a call waits, runs in smaller parts, or is refused by name."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import lodserve
from lodserve import Client, Tensor
from lodserve_server.machine import sensors
from lodserve_server.overload import working_memory
from lodserve_server.overload.load_grant import LoadGrant
from lodserve_server.overload.working_memory import Grant, MemoryTakenError, WorkingMemory
from lodserve_server.pipelines.metered_model import MeteredModel
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.opening import open_model
from support.memory import anonymous_resident, peak_resident
from support.pipelines import onnx_model, write_pipeline
from support.server import Server, wait_until

MIB = 1 << 20
LIMIT = 384 * MIB
# The real server, told that it has so much memory and no neighbours.
SMALL_BOX = f"""
from lodserve_server.machine import allocator, sensors
sensors.memory = lambda *_, **__: sensors.Memory(allocator.resident_bytes(), {LIMIT})
import lodserve_server.__main__
"""
SEQUENCES = """
inputs.X = { type = "float32", shape = [-1, 1], lod_levels = 1, example = [[1], [2], [4]] }
steps.model = { model = "model.onnx", input = "X", sequence_axis = 1, max_batch = 64 }
outputs.Out = "model"
"""


def attention():
    """Each step's dot products with all steps, squared and summed: it is quadratic in memory."""
    nodes = [
        ("Transpose", ["x"], "t", {"perm": [0, 2, 1]}),
        ("MatMul", ["x", "t"], "pairs", {}),
        ("Mul", ["pairs", "pairs"], "squares", {}),
        ("MatMul", ["squares", "x"], "y", {}),
    ]
    port = ("float32", ["N", "T", 1])
    return onnx_model(nodes, {"x": port}, {"y": port})


def widening(width):
    """Linear in memory: each element becomes `width` of them for a while."""
    nodes = [
        ("MatMul", ["x", "w"], "wide", {}),
        ("Sigmoid", ["wide"], "active", {}),
        ("ReduceMax", ["active", "last"], "y", {}),
    ]
    port = ("float32", ["N", "T", 1])
    constants = {"w": np.ones((1, width), np.float32), "last": np.int64([-1])}
    return onnx_model(nodes, {"x": port}, {"y": port}, **constants)


def stacking(layers, size):
    """Whatever its input, it makes `layers` tensors of `size` bytes, and needs them all at once."""
    nodes = [
        ("ReduceMax", ["x"], "one", {"keepdims": 0}),
        ("Expand", ["one", "shape"], "t0", {}),
        *[("Sin", [f"t{n}"], f"t{n + 1}", {}) for n in range(layers - 1)],
        ("Max", [f"t{n}" for n in range(layers)], "all", {}),
        ("ReduceMax", ["all"], "most", {"keepdims": 0}),
        ("Add", ["x", "most"], "y", {}),
    ]
    port = ("float32", ["N", "T", 1])
    return onnx_model(nodes, {"x": port}, {"y": port}, shape=np.int64([size // 4]))


def texts(count, length):
    return {"X": Tensor.from_sequences([np.ones((length, 1), np.float32)] * count)}


@pytest.mark.parametrize(
    ("model", "items", "length"),
    [
        pytest.param(attention(), 1, 4000, id="quadratic"),
        pytest.param(attention(), 2, 4000, id="quadratic batch"),
        pytest.param(widening(2048), 2, 8000, id="linear"),
        pytest.param(stacking(4, 8 * MIB), 1, 8000, id="constant"),
    ],
)
def test_the_estimate_covers_a_run_far_larger_than_the_probes(tmp_path, model, items, length):
    (tmp_path / "model.onnx").write_bytes(model)
    opened = open_model(tmp_path / "model.onnx")
    metered, run = MeteredModel(opened), Run({})
    metered.run({"x": np.ones((1, 3, 1), np.float32)}, Run({}))
    feeds = {"x": np.ones((items, length, 1), np.float32)}
    (result,) = metered.run(feeds, run, items)
    assert run.memory.held == result.nbytes
    assert 1 <= run.memory.peak / opened.measure(feeds) < 2


@pytest.fixture
def process():
    return SimpleNamespace(resident=192 * MIB)


@pytest.fixture
def budget(monkeypatch, process):
    monkeypatch.setattr(sensors, "memory", lambda **_: sensors.Memory(0, 512 * MIB))
    for reading in ("resident_bytes", "settled_bytes"):
        monkeypatch.setattr(working_memory, reading, lambda: process.resident)
    budget = WorkingMemory(SimpleNamespace(size=2))
    budget.message_bytes = lambda: 0
    assert budget.room == 256 * MIB  # So each worker's share is 32 MiB.
    return budget


def test_a_small_call_never_waits_for_a_large_one(budget):
    with closing(Grant(budget)) as large, closing(Grant(budget)) as other:
        large.take(224 * MIB, "large")
        other.take(32 * MIB, "small")
        with pytest.raises(MemoryTakenError, match="decoding needs 64 MiB"):
            other.take(32 * MIB, "decoding")
        with pytest.raises(lodserve.TooLargeError, match=r"more needs 225 MiB .* only 224 MiB"):
            large.take(MIB, "more")
        assert not budget.may_start(64 * MIB)
    assert (budget.reserved(), budget.may_start(224 * MIB)) == (0, True)


def test_a_waiting_call_goes_first_unless_there_is_room_for_both(budget):
    budget.awaited = 200 * MIB
    with closing(Grant(budget)) as newer:
        newer.take(56 * MIB, "newer")
        with pytest.raises(MemoryTakenError):
            newer.take(MIB, "newer")


def test_a_call_does_not_wait_for_what_waiting_requests_hold(budget):
    budget.message_bytes = lambda: 100 * MIB
    with pytest.raises(lodserve.OverloadedError, match="requests hold 100 MiB") as refusal:
        Grant(budget, promised=200 * MIB).take(200 * MIB, "first")
    assert refusal.type is not MemoryTakenError


def test_room_is_kept_for_another_upload_like_the_last(budget):
    budget.note_upload(20 * MIB)
    with closing(Grant(budget)) as call:
        call.take(176 * MIB, "the rest")
        with pytest.raises(MemoryTakenError):
            call.take(MIB, "too much")


def test_memory_that_nobody_reserved_is_not_given_out(budget, process):
    process.resident += 100 * MIB
    with closing(Grant(budget)) as call:
        with pytest.raises(MemoryTakenError):
            call.take(125 * MIB, "too much")
        call.take(124 * MIB, "the rest")


def test_a_loaded_pipeline_takes_room_until_it_is_freed(budget):
    pipeline = Run({})
    with closing(LoadGrant(budget, abandoned := threading.Event())) as load:
        load.take(150 * MIB, "loading")
        load.keep(100 * MIB, pipeline)
        abandoned.set()
        with pytest.raises(lodserve.CancelledError):
            load.take(MIB, "its dry run")
    assert budget.room == 156 * MIB
    del pipeline
    assert budget.room == 256 * MIB


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("small box")
    write_pipeline(root / "attention", SEQUENCES, model_onnx=attention())
    return root


@pytest.fixture(scope="module")
def server(root):
    command = [sys.executable, "-c", SMALL_BOX]
    with Server("--pipelines", root, "--reload-interval", 0.05, command=command) as running:
        yield running
        assert running.stop() == 0
        assert "Traceback" not in running.output()


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address, retries=0, timeout=None) as connected:
        yield connected


def test_calls_that_would_not_fit_together_all_get_their_answers(server, client):
    at_rest = anonymous_resident(server.process.pid)
    # In one run, the first kind would take 500 MiB. The second takes about 90 MiB an item.
    calls = [(64, 1000), (1, 3400)] * 3
    with ThreadPoolExecutor(len(calls)) as threads:
        results = threads.map(lambda call: client.run("attention", texts(*call)), calls)
        for (count, length), result in zip(calls, results, strict=True):
            np.testing.assert_array_equal(result["Out"].data, np.full((count * length, 1), length))
    assert peak_resident(server.process.pid) < LIMIT
    wait_until(lambda: anonymous_resident(server.process.pid) < at_rest + 16 * MIB)


def test_an_item_that_cannot_fit_is_refused_by_name(client):
    why = r"^attention: step model: running the model on \[1, 9000, 1\] needs .* of its 384 MiB"
    with pytest.raises(lodserve.TooLargeError, match=why):
        client.run("attention", texts(1, 9000))


def test_a_reload_that_would_not_fit_is_refused_and_the_old_version_serves(client, root):
    model = onnx.load_from_string(widening(1))
    weights = model.graph.initializer[0]
    weights.dims[1] = LIMIT // 4
    onnx.external_data_helper.set_external_data(weights, "weights.data", 0, LIMIT)
    weights.ClearField("raw_data")
    with (root / "attention/weights.data").open("wb") as file:
        file.truncate(LIMIT)
    (root / "attention/model.onnx").write_bytes(model.SerializeToString())
    wait_until(lambda: "step model: loading model.onnx needs" in client.status().pipelines[0].error)
    assert client.run("attention", texts(1, 2))["Out"].data.tolist() == [[2], [2]]


def test_a_model_whose_first_run_would_not_fit_is_stopped_and_refused(server, client, root):
    write_pipeline(root / "greedy", SEQUENCES, model_onnx=stacking(100, 8 * MIB))
    wait_until(lambda: "running the model needs more memory" in str(client.status().pipelines))
    assert peak_resident(server.process.pid) < 2 * LIMIT  # The whole run takes 800 MiB.
