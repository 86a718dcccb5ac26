"""ncnn models: ports, results, inputs that ncnn would crash on, and damaged files."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.machine.allocator import settled_bytes
from lodserve_server.runtimes.model import ModelOptions, ModelPort, Uninterrupted
from lodserve_server.runtimes.opening import open_model

ncnn = pytest.importorskip("ncnn")

WEIGHTS = np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32)
CONVOLUTION = "Convolution conv 1 1 x y 0=8 1=3 6=216"


def floats(values):
    """Weights start with a tag for their type, which is 0 for float32."""
    return bytes(4) + np.asarray(values, np.float32).tobytes()


WEIGHT_BYTES = floats(WEIGHTS)


@pytest.fixture
def load(tmp_path):
    def load(*layers, weights=b"", **options):
        blobs = sum(int(layer.split()[3]) for layer in layers)
        path = tmp_path / "model.ncnn.param"
        path.write_text("\n".join(["7767517", f"{len(layers)} {blobs}", *layers, ""]))
        path.with_suffix(".bin").write_bytes(weights)
        return open_model(path, ModelOptions(**options))

    return load


@pytest.fixture
def convolution(load):
    return load("Input x 0 1 x", CONVOLUTION, weights=WEIGHT_BYTES)


def run(model, *feeds):
    names = [port.name for port in model.inputs]
    return model.run(dict(zip(names, feeds, strict=True)), Uninterrupted())


def image(*shape):
    return np.random.default_rng(1).uniform(-1, 1, (1, *shape)).astype(np.float32)


def convolved(x, weights=WEIGHTS):
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, weights)


def test_parallel_runs_on_any_layout_match_numpy_without_the_files(convolution, tmp_path):
    assert convolution.inputs == [ModelPort("x", "float32", (1, 3, -1, -1))]
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    # A channel of 35 values is padded in ncnn.
    feeds = [image(3, 5, 7), image(7, 5, 3).transpose(0, 3, 2, 1), image(3, 9, 8)[..., ::-1]] * 5
    feeds[0].flags.writeable = False
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: run(convolution, x)[0], feeds))
    for x, result in zip(feeds, results, strict=True):
        np.testing.assert_allclose(result, convolved(x), atol=1e-5)


@pytest.mark.parametrize(
    ("stated", "shapes"),
    [
        ("0=7 1=5 2=3", {}),
        ("-23330=4,3,7,5,3", {}),
        ("-23330=5,3,7,5,1,3", {}),
        ("0=9 1=9 2=3", {"x": (1, 3, 5, 7)}),
    ],
)
def test_a_known_input_shape_gives_the_output_shape(load, stated, shapes):
    model = load(f"Input x 0 1 x {stated}", CONVOLUTION, weights=WEIGHT_BYTES, shapes=shapes)
    assert [port.shape for port in (*model.inputs, *model.outputs)] == [(1, 3, 5, 7), (1, 8, 3, 5)]


def test_an_unknown_input_shape_asks_for_the_key(load):
    with pytest.raises(InvalidArgumentError, match=r'shapes = \{ "x"'):
        load("Input x 0 1 x", "ReLU r 1 1 x y")


def test_outputs_are_in_order_and_may_be_any_blobs(load):
    layers = (
        "Input in0 0 1 in0 0=2",
        "BinaryOp double 1 1 in0 inner 0=2 1=1 2=2.0",
        "Split split 1 2 inner a b",
        "ReLU relu 1 1 a out1",
        "AbsVal abs 1 1 b out0",
    )
    x = np.array([[-1, 2]], np.float32)
    assert [each.tolist() for each in run(load(*layers), x)] == [[[2, 4]], [[0, 4]]]
    picked = load(*layers, outputs=("out1", "inner", "in0"))
    assert [each.tolist() for each in run(picked, x)] == [[[0, 4]], [[-2, 4]], [[-1, 2]]]
    with pytest.raises(InvalidArgumentError, match="iner"):
        load(*layers, outputs=("iner",))


def test_ultralytics_metadata_reads_as_in_its_onnx_files(load, tmp_path):
    (tmp_path / "metadata.yaml").write_text("task: detect\nimgsz: [64, 64]\nnames: {0: cat}\n")
    model = load("Input x 0 1 x", CONVOLUTION, weights=WEIGHT_BYTES)
    assert model.metadata == {"task": "detect", "imgsz": "[64, 64]", "names": "{0: 'cat'}"}


def test_an_embedding_takes_ids_of_its_vocabulary(load):
    table = image(5, 2)[0]
    model = load("Input x 0 1 x", "Embed e 1 1 x y 0=2 1=5 3=10", weights=floats(table))
    assert model.inputs == [ModelPort("x", "int32", (1, -1))]
    ids = np.array([[4, 0, 2]], np.int32)
    np.testing.assert_array_equal(run(model, ids)[0], table[ids])
    with pytest.raises(InvalidArgumentError, match="from 0 to 4"):
        run(model, ids + 1)


def test_an_int8_file_runs(load):
    weights = np.rint(WEIGHTS * 30).astype(np.int8)
    scales = np.array([30] * 8 + [127], np.float32)
    stored = (0x000D4B38).to_bytes(4, "little") + weights.tobytes() + scales.tobytes()
    model, x = load("Input x 0 1 x", f"{CONVOLUTION} 8=2", weights=stored), image(3, 5, 7)
    expected = convolved(np.rint(x * 127) / 127, weights / 30)
    np.testing.assert_allclose(run(model, x)[0], expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_lower_precision_is_used_or_refused(load, precision):
    try:
        model = load("Input x 0 1 x", CONVOLUTION, weights=WEIGHT_BYTES, precision=precision)
    except InvalidArgumentError as error:
        assert f'"{precision}", but ncnn cannot' in str(error)  # noqa: PT017
        assert not ncnn.cpu_support_arm_asimdhp()
    else:
        x = image(3, 5, 7)
        assert 1e-4 < np.abs(run(model, x)[0] - convolved(x)).max() < 0.2


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((4, 5, 5), r"must be \[1, 3, -1, -1\]"),
        ((3, 5), r"must be \[1, 3, -1, -1\]"),
        ((3, 0, 5), "must have from 1"),
        ((3, 2, 5), r"Convolution layer conv .* at least \[3, 3\], but gets \[1, 3, 2, 5\]"),
    ],
)
def test_an_unfit_input_is_refused(convolution, shape, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        run(convolution, image(*shape))


@pytest.mark.parametrize(
    ("layer", "weights", "fit", "unfit"),
    [
        (CONVOLUTION, WEIGHT_BYTES, [(3, 3, 3)], [(8, 3, 3)]),
        ("Pooling l 1 1 x y 1=3 2=2 5=1", b"", [(4, 3, 3)], [(4, 3, 2)]),
        ("InnerProduct l 1 1 x y 0=8 2=216", WEIGHT_BYTES, [(3, 3, 3)], [(3, 3, 4)]),
        ("Gemm l 1 1 x y 3=1 5=1 6=1 8=8 9=27 10=-1", WEIGHT_BYTES, [(2, 27)], [(27, 2)]),
        ("Reshape l 1 1 x y 0=-1 1=4", b"", [(2, 6)], [(2, 5)]),
        ("Slice l 1 2 x y y2 -23300=2,4,-233", b"", [(5, 2)], [(3, 2)]),
        ("PReLU l 1 1 x y 0=4", bytes(16), [(4, 2)], [(8, 2)]),
        ("Crop l 1 1 x y -23309=1,4 -23310=1,99 -23311=1,1", b"", [(2, 5)], [(2, 3)]),
        ("Pooling l 1 1 x y 1=3 2=2", b"", [(5, 4, 8)], [(5, 2, 8)]),
        ("Crop l 2 1 x z y 0=1 1=1", b"", [(2, 4, 4), (2, 3, 3)], [(2, 4, 4), (2, 3, 4)]),
        ("CopyTo l 2 1 x z y 0=2", b"", [(2, 4), (2, 2)], [(2, 4), (2, 3)]),
        ("GridSample l 2 1 x z y", b"", [(2, 4, 4), (3, 3, 2)], [(2, 4, 4), (3, 3, 1)]),
        (
            "SDPA l 3 1 x z w y",
            b"",
            [(2, 3, 4), (2, 5, 4), (2, 5, 6)],
            [(2, 3, 4), (2, 5, 4), (2, 4, 6)],
        ),
        ("Concat l 2 1 x z y", b"", [(4, 2), (1, 2)], [(4, 2), (4, 3)]),
        ("Eltwise l 2 1 x z y 0=1", b"", [(4, 2), (4, 2)], [(4, 2), (4, 1)]),
        ("BinaryOp l 2 1 x z y", b"", [(4, 2), (4, 1)], [(4, 2), (4, 3)]),
        ("MatMul l 2 1 x z y", b"", [(4, 2), (2, 3)], [(4, 2), (3, 3)]),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_each_layer_checks_its_inputs(load, layer, weights, fit, unfit):
    shapes = {name: (1, *[-1] * len(shape)) for name, shape in zip("xzw", fit, strict=False)}
    inputs = [f"Input {name} 0 1 {name}" for name in shapes]
    model = load(*inputs, layer, weights=weights, shapes=shapes)
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match=f"the model's {layer.split()[0]} layer"):
            run(model, *(image(*shape) for shape in unfit))
        assert run(model, *(image(*shape) for shape in fit))[0].size


@pytest.mark.parametrize(
    ("layer", "weights", "reason"),
    [
        (CONVOLUTION, WEIGHT_BYTES[:-4], "cut short"),
        (CONVOLUTION, b"", "cut short"),
        (CONVOLUTION, WEIGHT_BYTES + bytes(4), "take 868 of the 872 bytes"),
        ("Convolution conv 1 1 x y 0=0 1=3 6=216", WEIGHT_BYTES, "ncnn"),
        ("YoloV5Focus focus 1 1 x y", b"", "no layer of the type YoloV5Focus"),
        ("ReLU r 1 1 w y", b"", "reads w, which nothing makes"),
        ("ReLU r 1 1 x y 0", b"", "the line of ReLU r is damaged"),
        ("Slice s 1 2 x y z", b"", "2 outputs, but 0 slices"),
        ("BinaryOp b 1 1 x y", b"", "cannot have 1 inputs"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else len(value),
)
def test_a_damaged_model_is_refused_quietly(load, capfd, layer, weights, reason):
    with pytest.raises(InvalidArgumentError, match=f"param is not a usable model: .*{reason}"):
        load("Input x 0 1 x 0=5 1=5 2=3", layer, weights=weights)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"7767517\n2 2\nInput x 0 1 x\n"])
def test_a_file_that_is_no_graph_is_refused(tmp_path, content):
    (path := tmp_path / "m.param").write_bytes(content)
    with pytest.raises(InvalidArgumentError, match=r"'m\.bin' is missing"):
        open_model(path)
    path.with_suffix(".bin").touch()
    with pytest.raises(InvalidArgumentError, match=r"not an ncnn|header says 2 2"):
        open_model(path)


def test_the_memory_of_a_large_run_is_measured_and_comes_back(convolution):
    x = image(3, 1000, 1000)
    before = settled_bytes()
    size = run(convolution, x)[0].nbytes
    convolution.release_memory({"x": x})
    assert settled_bytes() - before < size / 4
    assert size < convolution.measure({"x": x}) < 8 * size


def test_a_detector_refuses_the_sizes_at_which_its_branches_differ(workloads):
    model = open_model(workloads / "formats/fastestdet/FastestDet.param")
    assert run(model, image(3, 64, 96))[0].shape == (1, 85, 4, 6)
    for size in (1, 70):
        with pytest.raises(InvalidArgumentError, match="refuses this input"):
            run(model, image(3, size, size))
