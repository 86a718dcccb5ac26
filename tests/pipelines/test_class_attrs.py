"""Attributes that a request sets by class name."""

import json
import re

import grpc
import numpy as np
import pytest
from click.testing import CliRunner

from lodserve import Client, InvalidArgumentError
from lodserve_proto.oip import oip_pb2
from lodserve_server.cli import main
from lodserve_server.pipelines.folder import PipelineFolder
from support.pipelines import load, write_pipeline
from support.server import Server

NAMES = ["person", "traffic light", "crane", "0", "crane", "salt, pepper"]
PIPELINE = """
    inputs.X = { type = "float32", shape = [-1, 6] }
    attrs.classes = { default = [], labels = "names.json" }
    attrs.one = { default = "traffic light", labels = "names.json" }
    steps.kept = { op = "filter_detections", X = "X", classes = "$classes" }
    steps.one = { constant = "$one" }
    outputs = { Index = "kept.Index", One = "one" }
"""
ROWS = np.pad(np.arange(6, dtype=np.float32)[:, None], [(0, 0), (0, 5)])


def write(root, text=PIPELINE):
    return write_pipeline(root / "pick", text, names_json=json.dumps(NAMES))


@pytest.fixture(scope="module")
def pick(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("pipelines")))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([], [0, 1, 2, 3, 4, 5]),
        (["traffic light", "person", "person"], [0, 1]),
        ([5, 0], [0, 5]),
        (2, [2]),
        (["2", "0"], [2, 3]),
        ("crane", [2, 4]),
        ("salt, pepper", [5]),
        ("person, 1", [0, 1]),
    ],
)
def test_names_and_numbers(pick, given, wanted):
    assert pick({"X": ROWS}, {"classes": given})["Index"].data.ravel().tolist() == wanted


def test_one_class_and_its_default(pick):
    assert pick({"X": ROWS})["One"].data.tolist() == 1
    assert pick({"X": ROWS}, {"one": "person"})["One"].data.tolist() == 0


@pytest.mark.parametrize(
    ("attrs", "problem"),
    [
        ({"classes": ["Persons"]}, "unknown label 'Persons'; did you mean 'person'?"),
        ({"classes": ["9" * 5000]}, "unknown label"),
        ({"classes": [6]}, "a number from 0 to 5"),
        ({"classes": ["-1"]}, "a number from 0 to 5"),
        ({"classes": [1.0]}, "a number from 0 to 5"),
        ({"classes": True}, "a number from 0 to 5"),
        ({"one": ["person"]}, "a class is a name"),
        ({"one": "crane"}, "names the classes [2, 4]"),
    ],
)
def test_a_wrong_class(pick, attrs, problem):
    with pytest.raises(InvalidArgumentError, match=re.escape(problem)):
        pick({"X": ROWS}, attrs)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("default = []", 'default = ["cow"]', "unknown label 'cow'"),
        ("default = []", "default = [0]", "give the default as names"),
        ("default = []", "default = [], minimum = 1", "minimum"),
        ("names.json", "none.json", "no file 'none.json'"),
        ('classes = "$classes"', 'zone = "$classes"', "zone is of type float list"),
    ],
)
def test_a_wrong_declaration(tmp_path, old, new, problem):
    with pytest.raises(InvalidArgumentError, match=re.escape(problem)):
        load(write(tmp_path, PIPELINE.replace(old, new)))


def test_a_labels_file_outside_the_folder_is_watched(tmp_path):
    (tmp_path / "names.json").write_text(json.dumps(NAMES))
    folder = write(tmp_path, PIPELINE.replace("names.json", "../names.json"))
    assert "../names.json" in PipelineFolder(folder).scan()


def test_names_pass_through_the_client_the_command_line_and_the_open_protocol(tmp_path):
    write(tmp_path)
    with Server("--pipelines", tmp_path) as server:
        with Client(server.address) as client:
            for given in (["traffic light", "crane"], [1, 2, 4]):
                out = client.run("pick", {"X": ROWS}, {"classes": given})
                assert out["Index"].data.ravel().tolist() == [1, 2, 4]

        words = ["call", "pick", f"X={ROWS.tolist()}", "--attr", "classes=traffic light,5"]
        saved = tmp_path / "out.npz"
        said = CliRunner().invoke(main, [*words, "--address", server.address, "-o", str(saved)])
        assert said.exit_code == 0, said.output
        assert np.load(saved)["Index"].ravel().tolist() == [1, 5]

        with grpc.insecure_channel(server.address) as channel:
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            for given, wanted in [
                ({"string_param": "person, traffic light"}, [0, 1]),
                ({"int64_param": 4}, [4]),
            ]:
                request = oip_pb2.ModelInferRequest(
                    model_name="pick", parameters={"classes": given}, outputs=[{"name": "Index"}]
                )
                request.inputs.add(name="X", datatype="FP32", shape=ROWS.shape)
                request.raw_input_contents.append(ROWS.tobytes())
                reply = oip_pb2.ModelInferResponse.FromString(infer(request.SerializeToString()))
                assert np.frombuffer(reply.raw_output_contents[0], np.int32).tolist() == wanted
