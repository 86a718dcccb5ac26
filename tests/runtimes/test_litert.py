"""LiteRT models: quantised ports, open shapes, damaged files and memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.machine.allocator import settled_bytes
from lodserve_server.runtimes.model import ModelOptions, ModelPort, Uninterrupted
from lodserve_server.runtimes.opening import open_model

pytest.importorskip("ai_edge_litert")

from .tflite_files import tensor, write_model


def run(model, *feeds):
    names = [port.name for port in model.inputs]
    return model.run(dict(zip(names, feeds, strict=True)), Uninterrupted())


@pytest.fixture
def adder(tmp_path):
    tensors = [tensor(name, "float32", [-1, 4]) for name in ("a:0", "b:0", "Identity")]
    return write_model(tmp_path / "add.tflite", "ADD", tensors, signature=["a", "b", "sum"])


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -28), ("uint8", 100)])
def test_quantised_ports_take_and_give_real_values(tmp_path, dtype, zero):
    bias = np.array([0, 2, -4, 8])
    tensors = [
        tensor("x", dtype, [-1, 4], (0.5, zero)),
        tensor("bias", dtype, [4], (0.5, zero), bias * 2 + zero),
        tensor("y", dtype, [-1, 4], (0.25, zero - 50)),
    ]
    model = open_model(write_model(tmp_path / "m.tflite", "ADD", tensors))
    assert model.inputs == [ModelPort("x", "float32", (-1, 4), (-50, 77.5))]
    assert model.outputs == [ModelPort("y", "float32", (-1, 4), (-12.5, 51.25))]
    assert model.notes[0] == f"x is quantised to {dtype}, for real values from -50 to 77.5"
    x = np.random.default_rng(0).normal(20, 40, (100, 4)).astype(np.float32)
    x[0] = np.inf, -np.inf, 3e38, -3e38
    expected = np.clip(np.rint(np.clip(x, -50, 77.5) * 2) / 2 + bias, -12.5, 51.25)
    (y,) = run(model, x)
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, expected)


def test_integers_without_quantisation_keep_their_type(tmp_path):
    tensors = [tensor("x", "uint8", [2]), tensor("y", "int32", [2])]
    model = open_model(write_model(tmp_path / "m.tflite", "CAST", tensors))
    assert [port.dtype for port in (*model.inputs, *model.outputs)] == ["uint8", "int32"]
    assert run(model, np.array([7, 255], np.uint8))[0].tolist() == [7, 255]


def test_ports_have_the_names_of_the_signature(adder):
    model = open_model(adder)
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["a", "b", "sum"]


def test_parallel_runs_of_many_shapes_keep_their_results_without_the_file(adder):
    model = open_model(adder, ModelOptions(concurrency=2))
    adder.write_bytes(b"")
    feeds = [np.arange(4 * rows, dtype=np.float32).reshape(4, -1).T for rows in [1, 9, 9, 3] * 10]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: run(model, x, x + 1)[0], feeds))
    for x, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, 2 * x + 1)


def test_a_refused_input_leaves_the_model_usable(adder):
    model, ones = open_model(adder), np.ones((3, 4), np.float32)
    for other in (ones[:2], ones[:0], ones[:, :3], ones[0]):
        with pytest.raises(InvalidArgumentError, match="the model refuses this input"):
            run(model, ones, other)
        np.testing.assert_array_equal(run(model, ones, ones)[0], 2 * ones)


def test_shapes_fix_open_dimensions_only(adder):
    assert open_model(adder, ModelOptions(shapes={"a": (5, 4)})).inputs[0].shape == (5, 4)
    with pytest.raises(InvalidArgumentError, match=r"the model takes \[-1, 4\]"):
        open_model(adder, ModelOptions(shapes={"a": (5, 3)}))
    with pytest.raises(InvalidArgumentError, match="model input"):
        open_model(adder, ModelOptions(shapes={"c": (5, 4)}))


def test_the_memory_of_a_large_run_is_measured_and_comes_back(adder):
    model, x = open_model(adder), np.ones((1 << 20, 4), np.float32)
    before = settled_bytes()
    run(model, x, x)
    assert settled_bytes() - before > 2 * x.nbytes
    model.release_memory({})
    assert settled_bytes() - before < x.nbytes / 2
    assert 2.5 * x.nbytes < model.measure({"a": x, "b": x}) < 6 * x.nbytes


def test_a_failed_allocation_is_a_memory_error(adder):
    code = """
import pathlib, resource, sys, numpy as np
from lodserve_server.runtimes.model import Uninterrupted
from lodserve_server.runtimes.opening import open_model
model, x = open_model(pathlib.Path(sys.argv[1])), np.zeros((1 << 24, 4), np.float32)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + x.nbytes // 2,) * 2)
model.run({"a": x, "b": x}, Uninterrupted())
"""
    child = subprocess.run([sys.executable, "-c", code, adder], capture_output=True, check=False)
    assert child.stderr.splitlines()[-1].startswith(b"MemoryError: LiteRT")


def test_an_unknown_operator_is_named(tmp_path):
    tensors = [tensor(name, "float32", [-1]) for name in "xy"]
    with pytest.raises(InvalidArgumentError, match=r"not a usable model.*Frobnicate"):
        open_model(write_model(tmp_path / "m.tflite", "Frobnicate", tensors))


@pytest.mark.parametrize("kept", [0, 6, 200])
def test_a_truncated_file_is_refused(adder, kept):
    adder.write_bytes(adder.read_bytes()[:kept])
    with pytest.raises(InvalidArgumentError, match=r"add\.tflite is not a usable model"):
        open_model(adder)


def test_a_load_prints_nothing(adder):
    code = (
        "import pathlib, sys; from lodserve_server.runtimes.opening import open_model;"
        "open_model(pathlib.Path(sys.argv[1]))"
    )
    child = subprocess.run([sys.executable, "-c", code, adder], capture_output=True, check=True)
    assert child.stdout + child.stderr == b""


def test_the_segmenter_with_a_custom_operator_runs(workloads):
    model = open_model(workloads / "formats/mediapipe/selfie_segmentation.tflite")
    (mask,) = run(model, np.zeros((1, 256, 256, 3), np.float32))
    assert mask.shape == (1, 256, 256, 1)
    assert 0 <= mask.min() <= mask.mean() < 0.1
