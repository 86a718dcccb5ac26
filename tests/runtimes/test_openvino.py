import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from lodserve_proto.dtypes import as_array, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.machine.allocator import settled_bytes
from lodserve_server.runtimes.model import ModelOptions, ModelPort
from lodserve_server.runtimes.opening import open_model
from lodserve_server.runtimes.openvino import import_openvino, read_graph
from support.pipelines import many_products, onnx_model
from support.runtimes import SAMPLES, run

ov = import_openvino()
ops = ov.opset13
FORMATS = [name for name, sample in SAMPLES.items() if sample.runtime == "openvino"]
ROWS = ("float32", ["N", 2])


def opened(path, **options):
    return open_model(path, ModelOptions(**options), "openvino")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.fixture
def write(tmp_path):
    """Saves an ONNX model's bytes, or an OpenVINO graph as IR."""

    def save(model):
        if isinstance(model, bytes):
            (tmp_path / "m.onnx").write_bytes(model)
            return tmp_path / "m.onnx"
        ov.save_model(model, tmp_path / "m.xml", compress_to_fp16=False)
        return tmp_path / "m.xml"

    return save


def in_child(code, *arguments, **settings):
    """Returns what the code prints, as JSON."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


# The hook stops a request before it is made, so nothing leaves this machine.
_TELEMETRY = """
import os, pathlib, sys
def record(event, arguments):
    if event in ("urllib.Request", "socket.getaddrinfo", "socket.connect", "socket.sendto"):
        with open(sys.argv[1], "a") as file:
            print(event, file=file)
        raise OSError("this test has no network")
sys.addaudithook(record)
if sys.argv[2:]:
    from lodserve_server.runtimes.opening import open_model
    open_model(pathlib.Path(sys.argv[2]), runtime="openvino")
else:
    import time
    import openvino
    for _ in range(1000):
        if not os.path.getsize(sys.argv[1]):
            time.sleep(0.01)
print(0)
"""


@pytest.mark.parametrize("is_ours", [True, False], ids=["lodserve", "plain import"])
def test_only_a_plain_import_reports_its_use(write, tmp_path, is_ours):
    home, attempts = tmp_path / "home", tmp_path / "attempts"
    home.mkdir()
    attempts.touch()
    model = [write(many_products(1))] * is_ours
    in_child(_TELEMETRY, attempts, *model, env={"HOME": str(home)}, cwd=home)
    assert bool(attempts.read_text()) != is_ours
    assert [path.name for path in home.iterdir()] == ([] if is_ours else ["intel"])


_THREADS = """
import json, os, pathlib, sys, threading
import numpy as np
from lodserve_server.runtimes.model import ModelOptions
from lodserve_server.runtimes.opening import open_model
tasks = lambda: set(map(int, os.listdir("/proc/self/task")))
def serve():
    before, path, cpus = tasks(), pathlib.Path(sys.argv[1]), [int(sys.argv[2])]
    model = open_model(path, ModelOptions(threads=2), "openvino", cpus=cpus)
    os.sched_setaffinity(0, cpus)
    model.run({"x0": np.ones((300, 300), "f")}, None)
    masks = [sorted(os.sched_getaffinity(task)) for task in tasks() - before]
    print(json.dumps([masks, sorted(os.sched_getaffinity(os.getpid()))]))
threading.Thread(target=serve).start()
"""


def test_tbb_takes_the_planned_cores_and_not_the_main_threads(write):
    cpus = sorted(os.sched_getaffinity(0))
    masks, main = in_child(_THREADS, write(many_products(2)), cpus[-1])
    assert {tuple(mask) for mask in masks} == {(cpus[-1],)}
    assert main == cpus


@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_leaves_its_caller_pinned(write, threads):
    model, cpus = opened(write(many_products(4)), threads=threads), {max(os.sched_getaffinity(0))}
    with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, cpus)) as pool:
        caller = pool.submit(threading.get_native_id).result()
        # TBB lends the planned cores to a caller for the moment in which that starts a thread.
        pool.submit(run, model, np.eye(700, dtype=np.float32)).result()
        running = pool.submit(run, model, np.eye(700, dtype=np.float32))
        while not running.done():
            assert os.sched_getaffinity(caller) == cpus
            time.sleep(0.001)


def test_calls_run_at_once_and_on_their_callers_threads(write):
    model, x = opened(write(many_products(20)), concurrency=2), np.eye(700, dtype=np.float32)
    run(model, x[:2, :2])
    clocks, spent = [], []

    def long_call():
        clocks.append(time.pthread_getcpuclockid(threading.get_ident()))
        np.testing.assert_array_equal(run(model, x)[0], x)
        spent.append(time.thread_time())

    before = time.process_time()
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(long_call)
        while not clocks or time.clock_gettime(clocks[0]) < 0.02:
            time.sleep(0.001)
        run(model, x[:2, :2])
        meanwhile = time.clock_gettime(clocks[0])
        long.result()
    assert meanwhile < 0.8 * spent[0]
    assert spent[0] > 0.7 * (time.process_time() - before)


def test_ports_and_metadata_are_those_of_onnx_runtime(write):
    nodes = [("Add", ["b", "a"], "sum", {}), ("Identity", ["sum"], "z", {})]
    nodes += [("Identity", ["z"], "copy", {}), ("Identity", ["a"], "A", {})]
    inputs = {"b": ROWS, "unused": ROWS, "a": ROWS}
    proto = onnx.load_from_string(
        onnx_model(nodes, inputs, dict.fromkeys(["z", "A", "copy"], ROWS))
    )
    onnx.helper.set_model_props(proto, {"names": "{0: 'cat'}"})
    path = write(proto.SerializeToString())
    ours, theirs = opened(path), open_model(path)
    assert (ours.inputs, ours.outputs) == (theirs.inputs, theirs.outputs)
    assert ours.metadata == theirs.metadata
    arrays = list(normal(3, 4, 2))
    np.testing.assert_equal(run(ours, *arrays), run(theirs, *arrays))


def test_an_ir_has_metadata_and_names_for_unnamed_outputs(write):
    x = ops.parameter([2], np.float32, name="x")
    graph = ov.Model([ops.relu(x), ops.negative(x)], [x])
    graph.set_rt_info("cat dog", ["model_info", "labels"])
    model = opened(write(graph))
    assert model.metadata == {"labels": "cat dog"}
    assert [port.name for port in model.inputs + model.outputs] == ["x", "output_0", "output_1"]
    (only,) = run(opened(write(graph), outputs=("output_1",)), np.float32([1, -2]))
    assert only.tolist() == [-1, 2]


@pytest.mark.parametrize(
    "values",
    [[True, False], np.int64([-(2**31), 7]), np.uint8([255, 0]), np.float16([1, 2])],
    ids=lambda values: dtype_name(as_array(values)),
)
def test_dtypes(write, values):
    array = as_array(values)
    dtype = dtype_name(array)
    port = (dtype, ["N"])
    model = opened(write(onnx_model([("Identity", ["x"], "y", {})], {"x": port}, {"y": port})))
    assert model.outputs == [ModelPort("y", dtype, (-1,))]
    (result,) = run(model, array)
    assert (dtype_name(result), result.tolist()) == (dtype, array.tolist())


def test_strings_are_refused(write):
    port = (object, ["N"])
    with pytest.raises(InvalidArgumentError, match="x holds string, which is not supported"):
        opened(write(onnx_model([("Identity", ["x"], "y", {})], {"x": port}, {"y": port})))


def test_an_integer_that_openvino_would_change_is_refused(write):
    port = ("int64", ["N"])
    model = opened(write(onnx_model([("Abs", ["x"], "y", {})], {"x": port}, {"y": port})))
    with pytest.raises(InvalidArgumentError, match=r"x holds 2147483648, but .* 32 bits"):
        run(model, np.int64([1, 2**31]))


def test_one_call_does_not_see_the_state_of_another(write):
    x = ops.parameter([1], np.float32, name="x")
    total = ops.add(ops.read_value(ops.constant(np.float32([0])), "total", np.float32, [1]), x)
    model = opened(write(ov.Model([ops.result(total)], [ops.assign(total, "total")], [x])))
    assert [run(model, np.float32([3]))[0].item() for _ in range(3)] == [3, 3, 3]


def product(weights, *nodes, **constants):
    port = ("float32", ["N", len(weights)])
    nodes = nodes or [("MatMul", ["x", "w"], "y", {})]
    return onnx_model(nodes, {"x": port}, {"y": port}, w=weights, **constants)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_precision_is_obeyed_or_refused(write, precision):
    w, x = normal(256, 256), normal(8, 256)
    able = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}[precision] not in able:
        with pytest.raises(InvalidArgumentError, match=f"{precision}.*cannot compute in it"):
            opened(write(product(w)), precision=precision)
        return
    (y,) = run(opened(write(product(w)), precision=precision), x)
    error = np.abs(y - x.astype(float) @ w).max() / np.abs(y).max()
    assert error < 1e-6 if precision == "float32" else 1e-5 < error < 2e-2


def test_weights_of_8_bits_leave_the_activations_in_float32(write):
    w, x = np.random.default_rng(0).integers(0, 256, (256, 256), np.uint8), normal(8, 256)
    rows = ops.parameter([-1, 256], np.float32)
    weights = ops.multiply(ops.convert(ops.constant(w), np.float32), np.full((256, 1), 0.5, "f"))
    (y,) = run(opened(write(ov.Model([ops.matmul(rows, weights, False, True)], [rows]))), x)
    assert np.abs(y - x.astype(float) @ w.T / 2).max() < 1e-5 * np.abs(y).max()


def test_a_quantised_file(write):
    w, x = np.random.default_rng(0).integers(-60, 60, (64, 64), np.int8), normal(8, 64)
    nodes = [
        ("QuantizeLinear", ["x", "s", "z"], "q", {}),
        ("DequantizeLinear", ["q", "s", "z"], "a", {}),
        ("DequantizeLinear", ["w", "s"], "b", {}),
        ("MatMul", ["a", "b"], "y", {}),
    ]
    (y,) = run(opened(write(product(w, *nodes, s=np.float32(1 / 16), z=np.uint8(128)))), x)
    np.testing.assert_allclose(y, np.rint(x * 16) @ w / 256, atol=1e-4)


def test_external_weights_are_read_once_and_must_be_there(tmp_path):
    w, x, path = normal(64, 64), normal(2, 64), tmp_path / "m.onnx"
    onnx.save(onnx.load_from_string(product(w)), path, save_as_external_data=True, location="w")
    model = opened(path)
    with (tmp_path / "w").open("r+b") as file:
        file.write(bytes(w.nbytes))
    np.testing.assert_allclose(run(model, x)[0], x @ w, atol=1e-4)
    os.truncate(tmp_path / "w", 0)
    np.testing.assert_allclose(run(model, x[:1])[0], x[:1] @ w, atol=1e-4)
    with pytest.raises(InvalidArgumentError, match="its weight file 'w' has 0 bytes"):
        opened(path)


def test_shapes_fix_an_input_and_what_follows(write):
    model = opened(write(product(normal(4, 4))), shapes={"x": (3, 4)})
    assert [port.shape for port in model.inputs + model.outputs] == [(3, 4), (3, 4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"X": (1, 4)}}, "shapes: unknown model input 'X'; did you mean 'x'"),
        ({"shapes": {"x": (4,)}}, r"shapes: x = \[4\], but that input has 2 dimensions"),
        ({"shapes": {"x": (1, 5)}}, "shapes: the model refuses them: in its MatMul node: Incompat"),
        ({"outputs": ("Y",)}, "outputs: unknown tensor 'Y'; did you mean 'y'"),
    ],
)
def test_wrong_keys(write, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        opened(write(product(normal(4, 4))), **options)


def test_outputs_may_be_inner_tensors_and_drop_the_rest(write):
    nodes = [("Neg", ["a"], "n", {}), ("Relu", ["n"], "r", {}), ("Add", ["r", "b"], "y", {})]
    path = write(onnx_model(nodes, {"b": ROWS, "a": ROWS}, {"y": ROWS}))
    model = opened(path, outputs=("r", "n"))
    assert [port.name for port in model.inputs + model.outputs] == ["a", "r", "n"]
    assert [y.tolist() for y in run(model, np.float32([[1, -2]]))] == [[[0, 2]], [[-1, 2]]]


@pytest.mark.parametrize("name", ["matrix_old", "multi_old"])
def test_a_paddle_program_gives_paddles_results(workloads, name):
    path = workloads / f"formats/paddle_nms/{name}.pdmodel"
    found = run(opened(path), normal(2, 3, 64, 64))
    with np.load(path.with_suffix(".expected.npz")) as expected:
        for result, key in zip(found, expected, strict=True):
            np.testing.assert_allclose(result, expected[key], atol=1e-4)


def test_a_tflite_file_agrees_with_its_onnx_twin(workloads):
    path, x = workloads / "formats/ultraface/slim-320.tflite", SAMPLES["litert"].input()
    scores, _ = run(open_model(path.with_suffix(".onnx")), x.transpose(0, 3, 1, 2).copy())
    np.testing.assert_allclose(run(opened(path), x)[1], scores, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("paddle_nms/seq_old.pdmodel", 'without it, and add a step with op = "sequence_softmax"'),
        ("mediapipe/selfie_segmentation.tflite", 'TransposeBias: run it with runtime = "litert"'),
    ],
)
def test_an_operator_that_cannot_run_gets_a_route(workloads, file, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read_graph(workloads / "formats" / file)


def test_an_onnx_operator_that_cannot_run_gets_a_route(write):
    path = write(onnx_model([("Rare", ["x"], "y", {})], {"x": ROWS}, {"y": ROWS}))
    with pytest.raises(InvalidArgumentError, match=r'Rare\S*: run it with runtime = "onnxruntime"'):
        opened(path)


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_file_is_unusable(workloads, tmp_path, capfd, name):
    path = SAMPLES[name].copy_to(tmp_path, workloads)
    whole, noise = path.read_bytes(), np.random.default_rng(0).bytes(5000)
    for content in (b"", whole[:8], whole[: len(whole) // 2], noise, whole[:100] + noise):
        path.write_bytes(content)
        with pytest.raises(InvalidArgumentError, match=f"^{path.name} is not a usable [^/]+$"):
            opened(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["openvino-ir", "openvino-paddle"])
def test_weights_that_are_missing_or_another_models(workloads, tmp_path, name):
    path = SAMPLES[name].copy_to(tmp_path, workloads)
    weights = tmp_path / Path(SAMPLES[name].files[1]).name
    whole, other = weights.read_bytes(), workloads / "formats/paddle_nms/matrix_old.pdiparams"
    for content in (b"", whole[:-4], whole + bytes(4), other.read_bytes() * 200):
        weights.write_bytes(content)
        with pytest.raises(InvalidArgumentError, match=f"file '{weights.name}' (has|is cut)"):
            opened(path)
    weights.unlink()
    with pytest.raises(InvalidArgumentError, match=f"weight file '{weights.name}' is missing"):
        opened(path)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("x", [normal(2, 3), normal(2)], ids=np.shape)
def test_a_refused_input_is_the_callers_error_and_does_no_harm(write, x, threads):
    model = opened(write(many_products(1)), threads=threads)
    with pytest.raises(InvalidArgumentError, match=r"^the model refuses this input: ") as caught:
        run(model, x)
    assert not any(noise in str(caught.value) for noise in ("src/", ".cpp", "Check '", "\n"))
    assert run(model, np.float32([[3]]))[0].item() == 9


def widening():
    """Makes a square of its input's length on the way to a row."""
    nodes = [("Transpose", ["x"], "t", {}), ("MatMul", ["t", "x"], "square", {})]
    nodes += [("MatMul", ["x", "square"], "y", {})]
    row = ("float32", [1, "N"])
    return onnx_model(nodes, {"x": row}, {"y": row})


def test_a_run_beyond_all_memory_is_a_memory_error(write):
    model = opened(write(widening()))
    with pytest.raises(MemoryError):
        run(model, np.zeros((1, 1 << 23), np.float32))
    assert run(model, np.float32([[2]]))[0].item() == 8


def test_a_runs_memory_is_measured_and_comes_back(write):
    model = opened(write(widening()), concurrency=2)
    feeds, square = {"x": normal(1, 4096)}, 4 * 4096**2
    run(model, normal(1, 8))
    before = settled_bytes()
    run(model, feeds["x"])
    assert settled_bytes() - before > 0.9 * square
    assert 0.9 * square < model.measure(feeds) < 2.2 * square
    run(model, feeds["x"])
    model.release_memory(feeds)
    assert settled_bytes() - before < 0.1 * square


_LOAD = """
import json, pathlib, sys
import numpy as np
from lodserve_server.machine.allocator import avoid_huge_pages, keep_large_blocks
from lodserve_server.runtimes.arena import _peak_growth
from lodserve_server.runtimes.model import ModelOptions
from lodserve_server.runtimes.opening import open_model
avoid_huge_pages(), keep_large_blocks()
reserved, options = [], ModelOptions(concurrency=3)
def load():
    model = open_model(pathlib.Path(sys.argv[1]), options, "openvino", reserve=reserved.append)
    model.run({port.name: np.ones(np.abs(port.shape), "f") for port in model.inputs}, None)
print(json.dumps([_peak_growth(load).peak, *reserved]))
"""


@pytest.mark.parametrize("weights", ["small", "float32", "float16", "int8"])
def test_a_load_reserves_its_peak(workloads, write, tmp_path, weights):
    port = ("float32", [1, 1024, 4, 4])
    nodes = [("Conv", ["x", "real" if weights == "int8" else "w"], "y", {"pads": [1] * 4})]
    w = np.ones((1024, 1024, 3, 3), np.int8 if weights == "int8" else np.float32)
    if weights == "int8":
        nodes.insert(0, ("DequantizeLinear", ["w", "s"], "real", {}))
    path = write(onnx_model(nodes, {"x": port}, {"y": port}, w=w, s=np.float32(0.1)))
    if weights == "float16":
        ov.save_model(read_graph(path), path := tmp_path / "half.xml", compress_to_fp16=True)
    peak, reserved = in_child(_LOAD, workloads / "FastestDet.onnx" if weights == "small" else path)
    assert peak < reserved < 3.5 * peak
