"""A loaded model needs none of its files."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from lodserve import Client
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes import onnx_inlining, onnx_session
from lodserve_server.runtimes.model import ModelOptions, Uninterrupted
from lodserve_server.runtimes.onnx_files import weight_files
from lodserve_server.runtimes.onnx_session import import_runtime
from lodserve_server.runtimes.opening import open_model
from support.pipelines import write_pipeline
from support.server import Server, wait_until

WIDTH = 4096
X = np.zeros((1, WIDTH), np.float32)
PIPELINE = """
    inputs.X = { type = "float32", shape = [-1, 4096] }
    steps.model = { model = "%s", input = "X" }
    outputs.Out = "model"
"""


def weights(value):
    return np.arange(WIDTH, dtype=np.float32) + value


def outside(folder, name, array, location="model.onnx.data", **entries):
    """Appends the array to a file, and gives a tensor that refers to it."""
    tensor = numpy_helper.from_array(array, name)
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    with (folder / location).open("ab") as file:
        where = {"location": location, "offset": file.tell(), "length": len(tensor.raw_data)}
        file.write(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (where | entries).items():
        if value is not None:
            tensor.external_data.add(key=key, value=str(value))
    return tensor


def port(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", WIDTH])


def add(*names):
    return helper.make_node("Add", names[:2], names[2:])


def save(folder, nodes, initializers=(), functions=(), **more):
    graph = helper.make_graph(nodes, "g", [port("x")], [port("y")], initializers, **more)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9, functions=functions)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


# Each of these writes a model that adds `w` to its input.
def one_file(folder, w, **entries):
    return save(folder, [add("x", "w", "y")], [outside(folder, "w", w, **entries)])


def no_offset_or_length(folder, w):
    return one_file(folder, w, offset=None, length=None)


def long_name(folder, w):
    return one_file(folder, w, location="é" * 100)


def subfolders_and_offsets(folder, w):
    outside(folder, "unused", np.ones(3, np.uint8), "a/b/w.bin")
    parts = [("p", w / 2, "a/b/w.bin"), ("q", w / 4, "./q"), ("r", w / 4, "a/b/w.bin")]
    nodes = [add("x", "p", "s"), add("s", "q", "t"), add("t", "r", "y")]
    return save(folder, nodes, [outside(folder, *part) for part in parts])


def constant(folder, w):
    node = helper.make_node("Constant", [], ["w"], value=outside(folder, "", w))
    return save(folder, [node, add("x", "w", "y")])


def subgraphs(folder, w):
    branches = {
        name: helper.make_graph(
            [add("x", "w", name)], name, [], [port(name)], [outside(folder, "w", array, name)]
        )
        for name, array in {"then_branch": -w, "else_branch": w}.items()
    }
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["most"], keepdims=0),
        helper.make_node("IsNaN", ["most"], ["is_nan"]),
        helper.make_node("If", ["is_nan"], ["y"], **branches),
    ]
    return save(folder, nodes)


def function(folder, w):
    body = [helper.make_node("Constant", [], ["w"], value=outside(folder, "", w)), add(*"awb")]
    shift = helper.make_function("local", "Shift", "a", "b", body, [helper.make_opsetid("", 18)])
    return save(folder, [helper.make_node("Shift", ["x"], ["y"], domain="local")], [], [shift])


def sparse(folder, w):
    indices = outside(folder, "i", np.arange(WIDTH), "indices")
    tensor = helper.make_sparse_tensor(outside(folder, "w", w), indices, [WIDTH])
    return save(folder, [add("x", "w", "y")], sparse_initializer=[tensor])


def symlinks(folder, w):
    """Hugging Face's cache is laid out like this."""
    one_file(folder, w)
    for name in ("snapshot", "blobs"):
        (folder / name).mkdir()
    for number, name in enumerate(["model.onnx", "model.onnx.data"]):
        (folder / name).rename(folder / f"blobs/{number}")
        (folder / "snapshot" / name).symlink_to(f"../blobs/{number}")
    return folder / "snapshot/model.onnx"


def inline(folder, w):
    return save(folder, [add("x", "w", "y")], [numpy_helper.from_array(w, "w")])


def ort(folder, w):
    options = import_runtime().SessionOptions()
    options.optimized_model_filepath = str(folder / "model.ort")
    import_runtime().InferenceSession(inline(folder, w), options)
    (folder / "model.onnx").unlink()
    return folder / "model.ort"


LAYOUTS = [one_file, no_offset_or_length, long_name, subfolders_and_offsets, constant, subgraphs]
LAYOUTS += [function, sparse, symlinks, inline, ort]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def answer(model):
    return model.run({"x": X}, Uninterrupted())[0][0]


def assert_independent(model, folder):
    assert str(folder) not in Path("/proc/self/maps").read_text()
    for file in files_in(folder):
        file.write_bytes(b"")
    np.testing.assert_array_equal(answer(model), weights(1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_session_outlives_its_files(layout, tmp_path):
    path = layout(tmp_path, weights(1))
    named = {file.resolve() for file in [path, *weight_files(path)]}
    assert named == set(files_in(tmp_path))
    assert_independent(open_model(path), tmp_path)


@pytest.mark.parametrize("limit", [0, 2 * X.nbytes])
def test_weights_beyond_protobufs_limit_load_too(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_inlining, "_MOST_INLINED_BYTES", limit)
    path = subfolders_and_offsets(tmp_path, weights(1))
    assert_independent(open_model(path), tmp_path)


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "."}, "'.' is missing"),
        ({"location": "../secret"}, "'../secret' is outside the model's folder"),
        ({"location": "a/../../secret"}, "is outside the model's folder"),
        ({"location": __file__}, "is outside the model's folder"),
        ({"offset": "1"}, "has 16384 bytes, but 'w' ends at byte 16385"),
        ({"offset": "-1"}, "is given the offset '-1'"),
        ({"length": "many"}, "and length 'many'"),
        ({"length": "8"}, "model.onnx is not a usable model"),
    ],
)
def test_a_bad_reference_is_refused_by_name(entries, problem, tmp_path):
    (tmp_path / "secret").write_bytes(X.tobytes())
    tensor = outside(tmp_path / "m", "w", weights(1))
    for entry in tensor.external_data:
        entry.value = entries.get(entry.key, entry.value)
    with pytest.raises(InvalidArgumentError, match=problem):
        open_model(save(tmp_path / "m", [add("x", "w", "y")], [tensor]))


def test_text_that_looks_like_a_reference_names_no_file(tmp_path):
    path = one_file(tmp_path, weights(1))
    model = onnx.load(path, load_external_data=False)
    model.metadata_props.add(key="location", value="notes.txt")
    path.write_bytes(model.SerializeToString())
    (tmp_path / "notes.txt").touch()
    assert weight_files(path) == [tmp_path / "model.onnx.data"]


def test_a_damaged_model_raises_only_our_error(tmp_path):
    path = subgraphs(tmp_path, weights(1))
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + random.bytes(1) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                onnx_session.bytes_to_open(path)
                weight_files(path)
            except InvalidArgumentError:
                refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
@pytest.mark.parametrize("kept", [0, 0.5, 1])
def test_a_copy_during_the_load_is_refused(name, kept, tmp_path, monkeypatch):
    path = one_file(tmp_path, weights(1))
    content, open_inlined = (tmp_path / name).read_bytes(), onnx_session.open_inlined
    before = (tmp_path / name).stat().st_ctime_ns

    def copy():
        (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
        return (tmp_path / name).stat().st_ctime_ns != before

    def copy_and_open(*arguments):
        wait_until(copy)
        return open_inlined(*arguments)

    monkeypatch.setattr(onnx_session, "open_inlined", copy_and_open)
    with pytest.raises(InvalidArgumentError, match=f"{name} changed while it was being read"):
        open_model(path)


def test_a_server_gives_the_old_answers_until_a_copy_is_whole(tmp_path):
    served, new = tmp_path / "served", tmp_path / "new"
    names = [layout.__name__ for layout in LAYOUTS]
    for root, value in ((served, 1), (new, 2)):
        for layout, name in zip(LAYOUTS, names, strict=True):
            (root / name).mkdir(parents=True)
            path = layout(root / name, weights(value))
            write_pipeline(root / name, PIPELINE % path.relative_to(root / name))
    files = [file.relative_to(new) for file in files_in(new) if file.suffix != ".toml"]

    with Server("--pipelines", served) as server, Client(server.address) as client:

        def versions():
            outs = [client.run(name, {"X": X})["Out"].data[0] for name in names]
            return {value for out in outs for value in out - weights(0)}

        assert str(served) not in Path(f"/proc/{server.process.pid}/maps").read_text()
        for file in files:
            os.truncate(served / file, 0)
        assert versions() == {1}
        for file in files:
            shutil.copyfile(new / file, served / file)
        wait_until(lambda: versions() == {2})
        assert str(served) not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize(("count", "stride"), [(2, 1), (64, 1), (256, 1), (256, 3)])
def test_a_large_machines_threads_stay_inside_the_plan(count, stride, tmp_path):
    allowed = os.sched_getaffinity(0)
    # Only the first of these CPUs exists.
    cpus = [max(allowed), *range(4096, 4096 + (count - 1) * stride, stride)]
    path = inline(tmp_path, weights(1))
    open_model(path)
    before = set(Path("/proc/self/task").iterdir())
    model = open_model(path, ModelOptions(threads=count), cpus=cpus)
    threads = set(Path("/proc/self/task").iterdir()) - before
    np.testing.assert_array_equal(answer(model), weights(1))
    assert [os.sched_getaffinity(int(t.name)) for t in threads] == [{cpus[0]}] * (count - 1)
    assert os.sched_getaffinity(0) == allowed
