"""Pipelines through a real server: the target, batching, fairness and reloading."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lodserve
from lodserve import Client, Tensor
from lodserve_kernels import run
from support.golden import assert_same
from support.pipelines import many_products, scaling_model, write_pipeline
from support.server import Server, wait_until

SCALE = """
doc = "Scales rows."
[inputs]
X = { type = "float32", shape = [-1, 2] }
[attrs]
axis = -1
[steps.model]
model = "model.onnx"
input = "X"
[steps.soft]
op = "softmax"
X = "model"
axis = "$axis"
[outputs]
Scaled = "model.y"
Soft = "soft"
"""

BATCHED = """
[batching]
max_size = 4
max_wait_ms = 60000
[inputs]
X = { type = "float32", shape = [-1], lod_levels = 1 }
[attrs]
shift = 0.0
[steps.guard]
python = "steps.py:guard"
inputs = { x = "X" }
attrs = { shift = "$shift" }
[steps.soft]
op = "sequence_softmax"
X = "guard"
[outputs]
Out = "soft"
Shifted = "guard"
"""

GUARD = """
from lodserve import InvalidArgumentError, Tensor

def guard(x, shift):
    if (x.data == -1).any():
        raise InvalidArgumentError("no -1, please")
    if (x.data == -2).any():
        raise RuntimeError(f"a secret of {__file__}")
    return Tensor(x.data + shift, x.lod)
"""

MATRICES = """
threads = "latency"
[inputs]
X = { type = "float32", shape = [-1, -1] }
[steps.model]
model = "model.onnx"
input = "X"
max_batch = 100000
[outputs]
Out = "model"
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("my pipelines")
    write_pipeline(root / "scale", SCALE, model_onnx=scaling_model(2, batch=1))
    write_pipeline(root / "batched", BATCHED, steps_py=GUARD)
    write_pipeline(root / "slow", MATRICES, model_onnx=many_products(2000))
    write_pipeline(root / "unfinished", SCALE)
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server("--pipelines", root, "--reload-interval", 0.05) as running:
        yield running
        assert running.stop() == 0


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


def state(client, name):
    return next((each for each in client.status().pipelines if each.name == name), None)


def test_a_pipeline_is_a_target_like_any_other(server, client):
    x = Tensor(np.float32([[1, 2], [3, 5]]), [[0, 0, 2]])
    out = client.run("scale", {"X": x}, {"axis": 0})
    assert_same(out["Scaled"], Tensor(2 * x.data, x.lod))
    assert_same(out["Soft"], run("softmax", {"X": out["Scaled"]}, {"axis": 0})["Out"])
    assert list(client.run("scale", {"X": x}, outputs=["Soft"])) == ["Soft"]

    target = client.describe("scale")
    assert (target.kind, target.doc, target.inputs[0].shape) == (
        "pipeline",
        "Scales rows.",
        [-1, 2],
    )
    with pytest.raises(lodserve.InvalidArgumentError, match=r"^scale: step soft: axis"):
        client.run("scale", {"X": x}, {"axis": 5})
    with pytest.raises(lodserve.InvalidArgumentError, match=r"^scale: X has shape \[1, 1\]"):
        client.run("scale", {"X": [[1]]})
    for step in ("model", "soft"):
        assert server.metric("lodserve_step_duration_seconds_count", target="scale", step=step) == 2


def together(client, requests):
    def call(request):
        try:
            return client.run("batched", *request)
        except lodserve.LodserveError as error:
            return error

    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(call, requests))


def test_requests_with_equal_attributes_are_joined_and_split_again(server, client):
    def passes():
        return server.metric("lodserve_step_duration_seconds_count", target="batched", step="soft")

    before = passes()
    shapes = [([[1, 2], []], 0), ([[3], [4, 5, 6]], 0), ([[7], [8]], 1), ([[], [9, 9]], 1)]
    requests = [({"X": Tensor.from_sequences(x)}, {"shift": shift}) for x, shift in shapes]
    for (inputs, attrs), out in zip(requests, together(client, requests), strict=True):
        x = inputs["X"]
        assert_same(out["Shifted"], Tensor(np.float32(x.data + attrs["shift"]), x.lod))
        assert_same(out["Out"], run("sequence_softmax", {"X": out["Shifted"]})["Out"])
    assert passes() - before == 2


def test_a_bad_request_fails_alone_and_reveals_nothing(server, client, root):
    good, refused, crashed, other = together(
        client, [({"X": Tensor([value], [[0, 1]])},) for value in (1, -1, -2, 4)]
    )
    assert (good["Shifted"].data, other["Shifted"].data) == (1, 4)
    assert str(refused) == "batched: step guard: no -1, please"
    assert isinstance(crashed, lodserve.InternalError)
    assert "secret" not in str(crashed)
    wait_until(lambda: "a secret of" in server.output())


def test_a_caller_that_gives_up_leaves_its_batch(client):
    with pytest.raises(lodserve.DeadlineExceededError):
        client.run("batched", {"X": Tensor([-1], [[0, 1]])}, timeout=0.05)
    wait_until(lambda: client.status().in_flight == client.status().queue_depth == 0)
    results = together(client, [({"X": Tensor([1, 2], [[0, 1, 2]])},)] * 2)
    assert [out["Out"].data.tolist() for out in results] == [[1, 1], [1, 1]]


def test_a_slow_model_starves_nobody_and_stops_when_abandoned(server, client):
    if len(client.status().workers) < 2:
        pytest.skip("needs two cores")
    with ThreadPoolExecutor() as threads, Client(server.address, timeout=None) as caller:
        for _ in range(3):
            threads.submit(caller.run, "slow", {"X": np.zeros((1500, 1500), np.float32)})
        wait_until(lambda: client.status().queue_depth == 2)
        assert client.health()
        assert client.run("softmax", {"X": [1]})["Out"].data == 1
    assert client.run("slow", {"X": [[1]]})["Out"].data == 1


def test_a_pipeline_that_never_loaded_says_so(server, client):
    assert state(client, "unfinished").error == (
        "unfinished/pipeline.toml: step model: the folder has no file 'model.onnx'; "
        "if this is a ready-made pipeline, fetch its model with "
        "`python deploy/pipelines/fetch.py unfinished --into DIR`, where DIR holds this folder"
    )
    assert server.metric("lodserve_pipeline_ready", target="unfinished") == 0
    with pytest.raises(lodserve.UnavailableError, match=r"^the pipeline unfinished failed to load"):
        client.run("unfinished", {})
    (frame,) = client.stream("unfinished", [{}])
    assert type(frame.error) is lodserve.UnavailableError


def test_a_call_to_a_broken_pipeline_goes_on_to_a_server_that_has_it(server, tmp_path):
    write_pipeline(tmp_path / "unfinished", SCALE, model_onnx=scaling_model(2))
    with (
        Server("--pipelines", tmp_path) as other,
        Client([server.address, other.address]) as both,
    ):
        wait_until(lambda: len({bool(len(both.status().pipelines) > 1) for _ in range(4)}) == 2)
        for _ in range(6):
            assert both.run("unfinished", {"X": [[1, 1]]})["Scaled"].data[0, 0] == 2


def test_a_folder_is_reloaded_without_dropping_a_call(server, client, root):
    def factor():
        return client.run("changing", {"X": [[1, 1]]})["Scaled"].data[0, 0]

    def hammer():
        seen = set()
        while not done.is_set():
            seen.add(factor())
        return seen

    folder = write_pipeline(root / "changing", SCALE, model_onnx=scaling_model(2))
    wait_until(lambda: (now := state(client, "changing")) and now.ready)
    done = threading.Event()
    with ThreadPoolExecutor() as threads:
        seen = threads.submit(hammer)
        try:
            (folder / "model.onnx").write_bytes(scaling_model(3)[:-40])
            error = wait_until(lambda: state(client, "changing").error)
            assert "model.onnx is not a usable model" in error
            assert str(root) not in error
            assert server.metric("lodserve_pipeline_broken", target="changing") == 1
            wait_until(lambda: "pipeline failed to load pipeline=changing" in server.output())
            assert factor() == 2

            (folder / "pipeline.toml").unlink()
            wait_until(lambda: "cannot read pipeline.toml" in state(client, "changing").error)
            write_pipeline(folder, SCALE, model_onnx=scaling_model(3))
            wait_until(lambda: factor() == 3)
            assert server.metric("lodserve_pipeline_broken", target="changing") == 0
        finally:
            done.set()
    assert seen.result() <= {2, 3}

    shutil.rmtree(folder)
    wait_until(lambda: state(client, "changing") is None)
    with pytest.raises(lodserve.NotFoundError):
        factor()


def test_a_pipeline_wins_over_an_operator_with_a_warning(server, client, root):
    call = ("softmax", {"X": np.float32([[1, 1]])})
    assert all("Out" in client.run(*call) for _ in range(5))
    write_pipeline(root / "softmax", SCALE, model_onnx=scaling_model(2))
    wait_until(lambda: "Scaled" in client.run(*call))
    wait_until(lambda: "hides the operator" in server.output())
    shutil.rmtree(root / "softmax")
    wait_until(lambda: "Out" in client.run(*call))


def test_a_python_step_that_never_returns_does_not_hold_the_stop(tmp_path):
    text = (
        'inputs.X = "float32"\nsteps.s = { python = "s.py:f", inputs.x = "X" }\noutputs.Out = "s"'
    )
    step = "import time\ndef f(x):\n    time.sleep(float(x.data[0]))\n    return x"
    write_pipeline(tmp_path / "stuck", text, s_py=step)
    with (
        Server("--pipelines", tmp_path, "--grace", 0) as server,
        ThreadPoolExecutor() as threads,
        Client(server.address) as client,
    ):
        threads.submit(client.run, "stuck", {"X": [3600]})
        wait_until(lambda: (now := client.status()).in_flight and not now.queue_depth)
        assert server.stop() == 0
