"""`lodserve init` keeps a model's ports, and a server then serves them by their own names."""

import json
import shlex
from pathlib import Path

import grpc
import numpy as np
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper, load_from_string

from lodserve import Client, InvalidArgumentError
from lodserve_proto.oip import oip_pb2
from lodserve_server.cli import main
from lodserve_server.runtimes.onnx_session import import_runtime
from support.pipelines import load, onnx_model, scaling_model, write_pipeline
from support.server import Server

F = "float32"
PHOTO = np.tile(np.array([10, 200, 90], np.uint8), (20, 30, 1))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lodserve(words, *, fails=False):
    result = CliRunner().invoke(main, shlex.split(words))
    assert (result.exit_code != 0) == fails, result.output
    return result.output


def init(model, flags=""):
    Path("m.onnx").write_bytes(model)
    said = lodserve(f"init m.onnx pipelines/m {flags}")
    return load(Path("pipelines/m")), said


def call_oip(channel, method, request):
    reply = channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
    return getattr(oip_pb2, f"{method}Response").FromString(reply(request.SerializeToString()))


def with_node(model, node, output):
    model = load_from_string(model)
    model.graph.node.append(node)
    model.graph.output.insert(0, helper.make_value_info(node.output[0], output))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model.SerializeToString()


def means(dtype, shape, axes, last="Identity"):
    nodes = [
        ("Cast", ["x"], "floats", {"to": 1}),
        ("ReduceMean", ["floats", "axes"], "mean", {"keepdims": 0}),
        (last, ["mean"], "y", {}),
    ]
    return onnx_model(nodes, {"x": (dtype, shape)}, {"y": (F, None)}, axes=axes)


def test_a_models_own_names_work_on_both_protocols_and_the_command_line():
    port = (F, ["N", 2])
    nodes = [("Sub", ["input.1", "input"], "output:0", {}), ("Neg", ["input"], "/head/y.0", {})]
    init(onnx_model(nodes, {"input.1": port, "input": port}, {"output:0": port, "/head/y.0": port}))
    with Server("--pipelines", "pipelines") as server:
        with Client(server.address) as client:
            out = client.run("m", {"input.1": [[5, 7]], "input": [[1, 2]]})
            assert out["output:0"].data.tolist() == [[4, 5]]
            assert [list(slot.shape) for slot in client.describe("m").outputs] == [[-1, 2]] * 2

        with grpc.insecure_channel(server.address) as channel:
            request = oip_pb2.ModelInferRequest(model_name="m")
            for name, row in {"input.1": [3, 3], "input": [1, 1]}.items():
                request.inputs.add(
                    name=name, datatype="FP32", shape=[1, 2], contents={"fp32_contents": row}
                )
            request.inputs.add(
                name="input.1.lod.0",
                datatype="INT64",
                shape=[2],
                contents={"int64_contents": [0, 1]},
            )
            request.outputs.add(name="output:0")
            request.outputs.add(name="/head/y.0.lod.0")
            reply = call_oip(channel, "ModelInfer", request)
            raw = dict(zip([o.name for o in reply.outputs], reply.raw_output_contents, strict=True))
            assert raw["output:0"] == np.array([2, 2], F).tobytes()
            assert raw["/head/y.0.lod.0"] == np.array([0, 1], np.int64).tobytes()
            metadata = call_oip(channel, "ModelMetadata", oip_pb2.ModelMetadataRequest(name="m"))
            assert [list(each.shape) for each in metadata.outputs] == [[-1, 2]] * 2

        call = f"call m --address {server.address}"
        lodserve(f"{call} input.1=[[5,7]] input=[[1,2]] --lod input.1=0,1 -o out.npz")
        again = lodserve(f"{call} input.1=out.npz:output:0 input=out.npz:/head/y.0 --json")
        assert json.loads(again)["tensors"]["output:0"]["data"] == [[5, 7]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ('input.1 = "float32"', 'if the name is "input.1", put it in quotes'),
        ('X = "float32"\n"X.lod.0" = "int64"', "the name of a LoD level of X"),
        ('X = "image"\n"X.0" = "int64"', "the name of an image of X"),
        ('X = "float32"\n"soft.Out" = "float32"', "soft.Out has the name of an input"),
        ('"a=b" = "float32"', "cannot hold ="),
    ],
)
def test_a_name_that_would_be_ambiguous_is_refused(inputs, message):
    text = f'steps.soft = {{ op = "softmax", X = "X" }}\noutputs.Out = "soft"\n[inputs]\n{inputs}'
    with pytest.raises(InvalidArgumentError, match=message):
        load(write_pipeline(Path("p"), text))


@pytest.mark.parametrize("classes", [["低", "high"], [7, -2]])
def test_a_zipmap_is_served_in_the_order_of_its_classes(classes):
    is_text = isinstance(classes[0], str)
    key = "classlabels_strings" if is_text else "classlabels_int64s"
    node = helper.make_node("ZipMap", ["y"], ["p"], domain="ai.onnx.ml", **{key: classes})
    value = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_map_type_proto(TensorProto.STRING if is_text else TensorProto.INT64, value)
    run, said = init(with_node(scaling_model(2), node, helper.make_sequence_type_proto(maps)))
    assert f"columns for {classes}" in said
    assert run({"x": [[1, 3]] * 40})["p"].data.tolist() == [[2, 6]] * 40


def test_a_sequence_of_tensors_is_served_with_their_lengths():
    node = helper.make_node("SequenceConstruct", ["x", "y"], ["both"])
    tensors = helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, None))
    out = init(with_node(scaling_model(2), node, tensors))[0]({"x": [[1, 3]] * 40})
    assert out["both"].data.tolist() == [[1, 3]] * 40 + [[2, 6]] * 40
    assert out["both.lengths"].data.tolist() == [40, 40]


def test_an_output_that_cannot_be_served_is_named():
    node = helper.make_node("Cast", ["y"], ["short"], to=TensorProto.BFLOAT16)
    output = helper.make_tensor_type_proto(TensorProto.BFLOAT16, None)
    assert "short is a tensor(bfloat16)" in init(with_node(scaling_model(2), node, output))[1]


@pytest.mark.parametrize(
    ("model", "want"),
    [
        (means("uint8", [1, 32, 32, 3], [1, 2]), [10, 200, 90]),
        (means("uint8", ["N", 32, 32, 1], [1, 2]), [131]),
        (means(F, [1, 1, 32, 32], [2, 3]), [(0.299 * 10 + 0.587 * 200 + 0.114 * 90) / 255]),
    ],
    ids=["uint8", "grey uint8", "grey"],
)
def test_grey_and_uint8_models_take_photos(model, want):
    np.testing.assert_allclose(init(model)[0]({"Image": [PHOTO] * 2})["y"].data, [want] * 2, 1e-4)


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_a_classifier_gets_its_labels_and_one_softmax(last):
    Path("names.txt").write_text("red\ngreen\nblue\n")
    out = init(means(F, [1, 3, 8, 8], [2, 3], last), "--labels names.txt")[0]({"Image": PHOTO})
    assert out["Labels"].data.tolist() == [["green", "blue", "red"]]
    assert out["Classes"].data.tolist() == [[1, 2, 0]]
    shares = np.exp(np.array([200, 90, 10]) / 255)
    np.testing.assert_allclose(out["Scores"].data[0], shares / shares.sum(), 1e-5)


@pytest.mark.parametrize(
    ("axes", "flag", "why"), [([3], "", "not [N, classes]"), ([2, 3], "--raw", "--raw gives")]
)
def test_labels_that_are_not_wired_are_explained(axes, flag, why):
    Path("names.txt").write_text("red\ngreen\nblue\n")
    assert why in init(means(F, [1, 3, 8, 8], axes), f"--labels names.txt {flag}")[1]


def test_an_ort_file_keeps_its_suffix():
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.optimized_model_filepath = "m.ort"
    runtime.InferenceSession(scaling_model(2), options)
    lodserve("init m.ort")
    assert Path("m/pipeline.toml").read_text().startswith("format = 2")
    assert {file.name for file in Path("m").iterdir()} == {"model.ort", "pipeline.toml"}
    assert load(Path("m"))({"x": [[1, 2]]})["y"].data.tolist() == [[2, 4]]
