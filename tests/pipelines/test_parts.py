"""A `latency` call spreads images, rows and sequences over the workers."""

import asyncio
import dataclasses
import os
import textwrap
import threading
from contextlib import closing

import numpy as np
import pytest

from lodserve_kernels import Tensor
from lodserve_kernels.pool import Pool
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import as_tensors
from lodserve_server.context import CallContext
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.loading import load_pipeline
from lodserve_server.pipelines.memory import NoRoomError, Reservation
from lodserve_server.pipelines.parts import map_parts
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.onnx_runtime import OnnxModel
from support.detect import PHOTOS, install_detect
from support.pipelines import RESOURCES, onnx_model, scaling_model, write_pipeline

CPU = min(os.sched_getaffinity(0))
PATIENCE = 60
RANDOM = np.random.default_rng(0)
TWO_CORES = dataclasses.replace(RESOURCES, fast_cpus=(CPU, CPU))
ROWS = """
    inputs.X = { type = "float32", shape = [-1, 2] }
    steps.model = { model = "model.onnx", input = "X" }
    outputs.Out = "model"
"""


def on_two_workers(function):
    async def run():
        results = []
        with closing(Pool([(CPU, 0), (CPU, 0)], pin=False)) as pool:
            await pool.run(lambda: results.append(function()), (), PATIENCE)
        return results[0]

    return asyncio.run(run())


def test_parts_run_together_and_keep_their_order_and_their_memory():
    run, both = Run({}, has_all_cores=True), threading.Barrier(2, timeout=PATIENCE)

    def work(index, own):
        own.memory.take(1000, "")
        both.wait()
        own.memory.resize(index, "")
        return index

    assert on_two_workers(lambda: map_parts(work, [1, 5, 2, 9], run)) == [0, 1, 2, 3]
    assert run.memory.held == 6
    assert run.memory.peak >= 2000


def test_a_part_that_finds_no_memory_beside_another_runs_alone():
    refused = threading.Event()

    class Small(Reservation):
        def resize(self, size, what):
            if size > 1500:
                refused.set()
                raise NoRoomError(what)
            super().resize(size, what)

    def work(index, own):
        with own.memory.borrow(1000, ""):
            assert refused.wait(PATIENCE)
        return index

    run = Run({}, memory=Small(), has_all_cores=True)
    assert on_two_workers(lambda: map_parts(work, [1] * 4, run)) == [0, 1, 2, 3]
    assert run.memory.held == 0


def test_stopping_the_run_interrupts_every_part_and_an_error_reaches_the_caller():
    run = Run({}, has_all_cores=True)
    both = threading.Barrier(2, run.stop, PATIENCE)

    def work(index, own):
        stopped = threading.Event()
        own.interrupt = stopped.set
        both.wait()
        raise InvalidArgumentError(f"stopped: {stopped.is_set()}")

    with pytest.raises(InvalidArgumentError, match="stopped: True"):
        on_two_workers(lambda: map_parts(work, [1, 1], run))


def answers_in_both_modes(folder, inputs, monkeypatch):
    """Also gives the number of the model's runs that were parts."""
    file, answers, parts, model_run = folder / "pipeline.toml", [], [], OnnxModel.run
    monkeypatch.setattr(
        OnnxModel, "run", lambda *args: parts.append(args[2].is_part) or model_run(*args)
    )
    text = file.read_text()
    for mode in ("throughput", "latency"):
        file.write_text(f'threads = "{mode}"\n{text}')
        pipeline = load_pipeline(folder, TWO_CORES)
        dry_run(pipeline)
        run = Run(pipeline.signature.check(as_tensors(inputs), {}), [CallContext()])
        answers.append(on_two_workers(lambda: pipeline.run(run)))  # noqa: B023
    for name, expected in answers[0].items():
        np.testing.assert_array_equal(answers[1][name].data, expected.data)
        assert list(map(list, answers[1][name].lod)) == list(map(list, expected.lod))
    return answers[1], sum(parts)


def test_photos(tmp_path, workloads, monkeypatch):
    photos = [(workloads / name).read_bytes() for name in PHOTOS]
    folder = install_detect(tmp_path, workloads)
    answer, parts = answers_in_both_modes(folder, {"Image": photos}, monkeypatch)
    assert len(answer["Out"].data) >= 3
    assert parts == 3


@pytest.mark.parametrize(("rows", "expected_parts"), [(1, 0), (3, 0), (7, 2)])
def test_rows(tmp_path, monkeypatch, rows, expected_parts):
    folder = write_pipeline(tmp_path, ROWS, model_onnx=scaling_model(3))
    x = RANDOM.normal(size=(rows, 2)).astype(np.float32)
    answer, parts = answers_in_both_modes(folder, {"X": x}, monkeypatch)
    np.testing.assert_array_equal(answer["Out"].data, 3 * x)
    assert parts == expected_parts


def test_rows_that_share_a_quantised_range_stay_in_one_run(tmp_path, monkeypatch):
    nodes = [
        ("ReduceMax", ["x"], "top", {}),
        ("Div", ["top", "levels"], "step", {}),
        ("Div", ["x", "step"], "steps", {}),
        ("Round", ["steps"], "whole", {}),
        ("Mul", ["whole", "step"], "y", {}),
    ]
    port = ("float32", ["N", 2])
    model = onnx_model(nodes, {"x": port}, {"y": port}, levels=np.float32(255))
    folder = write_pipeline(tmp_path, ROWS, model_onnx=model)
    x = RANDOM.random((8, 2), np.float32)
    assert answers_in_both_modes(folder, {"X": x}, monkeypatch)[1] == 0


def test_a_plug_in_is_loaded_once(tmp_path, monkeypatch):
    opened = []

    class Device(OnnxModel):
        def __init__(self, path, options):
            opened.append(options.threads)
            super().__init__(path, options)

    monkeypatch.setattr("lodserve_server.runtimes.opening.runtime_named", lambda name: Device)
    text = 'threads = "latency"' + textwrap.dedent(ROWS).replace('"X" }', '"X", runtime = "npu" }')
    folder = write_pipeline(tmp_path, text, model_onnx=scaling_model(3))
    load_pipeline(folder, TWO_CORES)
    assert opened == [2]


@pytest.mark.parametrize("last", ["model", "decode"])
@pytest.mark.parametrize(
    ("offsets", "expected_parts"), [([0, 20, 25, 45, 70], 4), ([0, 2, 68, 70], 0)]
)
def test_sequences_unless_one_is_most_of_the_work(
    tmp_path, monkeypatch, last, offsets, expected_parts
):
    text = f"""
        inputs.X = {{ type = "float32", shape = [-1, 2], lod_levels = 1 }}
        steps.model = {{ model = "model.onnx", input = "X", sequence_axis = 1, max_batch = 1 }}
        steps.decode = {{ op = "ctc_greedy_decode", X = "model" }}
        outputs.Out = "{last}"
        outputs.Text = "decode"
    """
    ports = {"x": ("float32", ["N", "T", 2])}, {"y": ("float32", ["N", "T", 2])}
    model = onnx_model([("Neg", ["x"], "y", {})], *ports)
    x = Tensor(RANDOM.normal(size=(70, 2)).astype(np.float32), [offsets])
    folder = write_pipeline(tmp_path, text, model_onnx=model)
    assert answers_in_both_modes(folder, {"X": x}, monkeypatch)[1] == expected_parts
