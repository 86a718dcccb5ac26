"""grpcurl, with nothing but reflection to go by."""

import base64
import json
import re
import subprocess
from pathlib import Path

import numpy as np

DOCS = Path(__file__).parents[2] / "docs"
SOFTMAX = [0.09003, 0.24473, 0.66524, 0.5, 0.5]


def grpcurl(server, *words):
    return subprocess.check_output(["grpcurl", "-plaintext", server.address, *words], text=True)


def run_documented(server, page, method):
    blocks = re.findall(r"```sh\n(grpcurl .*?)```", (DOCS / page).read_text(), re.DOTALL)
    [command] = [block for block in blocks if block.rstrip().endswith(method)]
    command = command.replace("localhost:8001", server.address)
    return json.loads(subprocess.check_output(["sh", "-c", command]))


def test_it_lists_and_describes_every_service(server):
    services = grpcurl(server, "list").split()
    assert {"inference.GRPCInferenceService", "lodserve.v1.InferenceService"} < set(services)
    for service in services:
        assert "  rpc " in grpcurl(server, "describe", service)
    methods = grpcurl(server, "list", "inference.GRPCInferenceService").split()
    assert "inference.GRPCInferenceService.ModelInfer" in methods


def test_the_documented_call_of_run(server):
    [output] = run_documented(server, "protocol.md", "lodserve.v1.InferenceService/Run")["outputs"]
    np.testing.assert_allclose(output["float_values"], SOFTMAX, atol=1e-5)
    assert output["lod"] == [{"offsets": ["0", "3", "5"]}]


def test_the_documented_call_of_model_infer(server):
    reply = run_documented(server, "migrating.md", "inference.GRPCInferenceService/ModelInfer")
    assert [output["name"] for output in reply["outputs"]] == ["Out", "Out.lod.0"]
    data, lod = map(base64.b64decode, reply["raw_output_contents"])
    np.testing.assert_allclose(np.frombuffer(data, "<f4"), SOFTMAX, atol=1e-5)
    assert np.frombuffer(lod, "<i8").tolist() == [0, 3, 5]
