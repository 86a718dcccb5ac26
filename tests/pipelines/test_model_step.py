import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest

from lodserve import InvalidArgumentError, Tensor
from lodserve_server.cli.check import examine
from lodserve_server.pipelines.metered_model import MeteredModel
from support.golden import assert_same
from support.pipelines import RESOURCES, load, onnx_model, scaling_model, write_pipeline
from support.server import wait_until

ROWS = """
[inputs]
X = { type = "float32", example = [[1, 2]] }
[steps.model]
model = "model.onnx"
input = "X"
max_batch = 4
[outputs]
Out = "model"
"""

SEQUENCES = """
[inputs]
X = { type = "float32", shape = [-1, 2], example_lod = [[0, 1]] }
[steps.model]
model = "model.onnx"
input = "X"
%s
[outputs]
"""


@pytest.mark.parametrize("batch", ["N", 1, 3])
@pytest.mark.parametrize("count", [0, 1, 3, 4, 10])
def test_any_batch_fits_any_model_and_keeps_its_lod(tmp_path, batch, count):
    run = load(write_pipeline(tmp_path, ROWS, model_onnx=scaling_model(2, batch)))
    x = Tensor.from_lengths(np.arange(2 * count, dtype=np.float32).reshape(-1, 2), [0, count])
    assert_same(run({"X": x})["Out"], Tensor(2 * x.data, x.lod))


def test_an_input_of_its_own_size_is_not_cut_with_the_batch(tmp_path):
    rows = ("float32", [1, 2])
    model = onnx_model(
        [("Mul", ["x", "k"], "y", {})], {"x": rows, "k": ("float32", [2])}, {"y": rows}
    )
    text = ROWS.replace("[steps", 'K = { type = "float32", shape = [2] }\n[steps')
    run = load(
        write_pipeline(tmp_path, text.replace("max_batch = 4", 'inputs.k = "K"'), model_onnx=model)
    )
    assert run({"X": [[1, 1], [2, 2]], "K": [3, 5]})["Out"].data.tolist() == [[3, 5], [6, 10]]


@pytest.mark.parametrize(("threads", "extra"), [("throughput", 0), ("latency", 2)])
def test_a_model_gets_a_pinned_thread_for_each_further_core(tmp_path, threads, extra):
    def tasks():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    # One core thrice, so that the planned mask differs from the inherited one on any machine.
    cpu = max(os.sched_getaffinity(0))
    resources = dataclasses.replace(RESOURCES, fast_cpus=(cpu,) * 3, pin=True)
    folder = write_pipeline(tmp_path, f'threads = "{threads}"' + ROWS, model_onnx=scaling_model(2))
    load(folder, resources)  # Importing the runtime may start threads of its own.
    before = tasks()
    run = load(folder, resources)
    started = tasks() - before
    assert len(started) == extra
    wait_until(lambda: all(os.sched_getaffinity(task) == {cpu} for task in started))
    assert run({"X": [[1, 2]]})["Out"].data.tolist() == [[2, 4]]


def test_a_shape_that_the_model_cannot_take_is_the_callers_fault(tmp_path):
    run = load(write_pipeline(tmp_path, ROWS, model_onnx=scaling_model(2)))
    with pytest.raises(InvalidArgumentError, match=r"step model: x has shape \[1, 3\].*\[-1, 2\]"):
        run({"X": [[1, 2, 3]]})


@pytest.mark.parametrize(("batch", "length"), [("N", "L"), (1, "L"), (2, 5)])
@pytest.mark.parametrize("lod", [[[0, 1, 4], [0, 0, 3, 4, 4]], [[0, 0], [0]], [[0, 1], [0, 0]]])
def test_sequences_are_padded_masked_and_cut_back(tmp_path, batch, length, lod):
    model = onnx_model(
        [("Neg", ["x"], "steps", {}), ("ReduceSum", ["mask", "axes"], "lengths", {})],
        {"x": ("float32", [batch, length, 2]), "mask": ("int64", [batch, length])},
        {"steps": ("float32", [batch, length, 2]), "lengths": ("int64", [batch, 1])},
        axes=[1],
    )
    text = SEQUENCES % 'sequence_axis = 1\nmask = "mask"' + 'S = "model"\nL = "model.lengths"'
    x = Tensor(np.arange(2 * lod[-1][-1], dtype=np.float32).reshape(-1, 2), lod)
    out = load(write_pipeline(tmp_path, text, model_onnx=model))({"X": x})
    assert_same(out["S"], Tensor(-x.data, lod))
    assert_same(out["L"], Tensor(np.diff(lod[-1])[:, None], lod[:-1]))


def test_a_model_may_take_sequences_last_and_shorten_them(tmp_path):
    model = onnx_model(
        [
            ("MaxPool", ["x"], "pooled", {"kernel_shape": [2], "strides": [2]}),
            ("Transpose", ["pooled"], "y", {"perm": [0, 2, 1]}),
        ],
        {"x": ("float32", ["N", 2, "W"])},
        {"y": ("float32", ["N", "T", 2])},
    )
    text = SEQUENCES % "sequence_axis = 2\nmax_batch = 1\nmin_length = 2" + 'Out = "model"'
    x = Tensor.from_lengths(np.arange(10).reshape(5, 2), [4, 0, 1])
    out = load(write_pipeline(tmp_path, text, model_onnx=model))({"X": x})["Out"]
    assert [rows.tolist() for rows in out.sequences()] == [[[2, 3], [6, 7]], [], [[8, 9]]]


@pytest.fixture
def shapes(monkeypatch):
    """The shape of x in each run of a model."""
    seen, run = [], MeteredModel.run

    def recording(model, feeds, *rest, **keys):
        seen.append((feeds["x"].shape, keys["items"]))
        return run(model, feeds, *rest, **keys)

    monkeypatch.setattr(MeteredModel, "run", recording)
    return seen


def negating(folder):
    port = ("float32", ["N", "T", 2])
    model = onnx_model([("Neg", ["x"], "y", {})], {"x": port}, {"y": port})
    text = SEQUENCES % "sequence_axis = 1" + 'S = "model"'
    return load(write_pipeline(folder, text, model_onnx=model))


def test_a_long_sequence_does_not_pad_the_short_ones(tmp_path, shapes):
    run = negating(tmp_path)
    shapes.clear()
    x = Tensor.from_lengths(np.arange(394, dtype=np.float32).reshape(-1, 2), [2, 90, 0, 100, 5])
    assert_same(run({"X": x})["S"], Tensor(-x.data, x.lod))
    assert shapes == [((2, 100, 2), 2), ((3, 5, 2), 3)]


def test_a_run_is_cut_to_what_fits_in_memory(tmp_path, shapes, monkeypatch):
    rows = load(write_pipeline(tmp_path / "rows", ROWS, model_onnx=scaling_model(2)))
    sequences = negating(tmp_path / "sequences")
    monkeypatch.setattr(MeteredModel, "items_that_fit", lambda _, size, run: max(6 // size, 1))
    shapes.clear()
    assert rows({"X": np.ones((4, 2))})["Out"].data.tolist() == [[2, 2]] * 4
    sequences({"X": Tensor.from_lengths(np.ones((7, 2)), [3, 1, 1, 1, 1])})
    assert shapes == [((3, 2), 3), ((1, 2), 1), ((1, 3, 2), 1), ((3, 1, 2), 3), ((1, 1, 2), 1)]


def test_weights_that_are_listed_as_inputs_get_a_warning(tmp_path):
    port = ("float32", ["N", 2])
    inputs = {"x": port, "k": ("float32", [])}
    model = onnx_model([("Mul", ["x", "k"], "y", {})], inputs, {"y": port}, k=np.float32(2))
    text = """
        inputs.X = { type = "float32", shape = [-1, 2] }
        steps.model = { model = "model.onnx", input = "X" }
        outputs.Out = "model"
    """
    report = examine(write_pipeline(tmp_path, text, model_onnx=model))
    assert "model.onnx lists 1 of its weights as inputs" in report["warnings"][0]
