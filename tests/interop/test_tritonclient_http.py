"""Triton's own REST client, unmodified. The detector's expected results are model-labelled."""

import ast
import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, shared_memory

from lodserve import Client, Tensor
from support.detect import PHOTOS, install_detect
from support.golden import CASES, load_case
from support.server import Server
from support.triton import call_of, tensors_of
from support.ultralytics import init, stored


@pytest.fixture(scope="module")
def server(tmp_path_factory, workloads):
    pipelines = tmp_path_factory.mktemp("pipelines")
    install_detect(pipelines, workloads)
    with Server("--pipelines", pipelines, "--http-port", 0, "--shared-memory") as server:
        server.rest = server.http_url.removeprefix("http://")
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture
def connected(server):
    with triton.InferenceServerClient(server.rest) as client:
        yield client


@pytest.fixture(scope="module")
def cases():
    return [load_case(name) for name in CASES]


def test_the_golden_cases_as_binary_data(connected, cases):
    for name, case in zip(CASES, cases, strict=True):
        result = connected.infer(
            **call_of(case.op, case.inputs, case.attrs, triton), request_id=name
        )
        assert result.get_response()["id"] == name
        case.check(tensors_of(result))


def test_the_golden_cases_as_json(connected, cases):
    for case in cases:
        call = call_of(case.op, case.inputs, case.attrs, triton, binary_data=False)
        names = tensors_of(connected.infer(**call))
        outputs = [triton.InferRequestedOutput(name, binary_data=False) for name in names]
        result = connected.infer(**call, outputs=outputs)
        assert all("data" in output for output in result.get_response()["outputs"])
        case.check(tensors_of(result))


def test_the_golden_cases_with_asyncio(server, cases):
    async def run():
        async with triton_aio.InferenceServerClient(server.rest) as client:
            for case in cases:
                result = await client.infer(**call_of(case.op, case.inputs, case.attrs, triton))
                case.check(tensors_of(result))

    asyncio.run(run())


@pytest.mark.parametrize("encoding", [None, "gzip", "deflate"])
def test_the_detect_pipeline(connected, workloads, encoding):
    photos = Tensor([[(workloads / name).read_bytes()] for name in PHOTOS])
    call = call_of("detect", {"Image": photos}, {"keep_top_k": 2}, triton)
    found = tensors_of(connected.infer(**call, request_compression_algorithm=encoding))
    assert [names.tolist() for names in found["Labels"].sequences()] == [
        [b"person"],
        [b"cat"],
        [b"cup", b"diningtable"],
    ]
    np.testing.assert_allclose(found["Out"].data[:, 1], [0.809, 0.830, 0.783, 0.647], atol=6e-4)


@pytest.mark.parametrize("encoding", [None, "gzip", "deflate"])
@pytest.mark.parametrize("is_binary", [False, True])
def test_values_that_are_not_finite_come_back(connected, encoding, is_binary):
    x = np.tile(np.float32([1.5, np.nan, np.inf, -np.inf]), 256)
    call = call_of("transpose", {"X": Tensor(x)}, {"axis": [0]}, triton, binary_data=is_binary)
    outputs = [triton.InferRequestedOutput("Out", is_binary)]
    result = connected.infer(**call, outputs=outputs, response_compression_algorithm=encoding)
    np.testing.assert_array_equal(result.as_numpy("Out"), x)


def test_classification_in_both_forms(server):
    x = {"X": Tensor(np.float32([[0, 99, 0], [99, 0, 0]]))}
    for module, address in ((triton, server.rest), (tritonclient.grpc, server.address)):
        outputs = [module.InferRequestedOutput("Out", class_count=1)]
        with module.InferenceServerClient(address) as client:
            result = client.infer(**call_of("softmax", x, {}, module), outputs=outputs)
        assert result.as_numpy("Out").tolist() == [[b"1.000000:1"], [b"1.000000:0"]]


def test_the_queries(connected):
    assert connected.is_server_live()
    assert connected.is_server_ready()
    assert connected.is_model_ready("softmax", "1")
    assert not connected.is_model_ready("softmax", "2")
    assert not connected.is_model_ready("nothing")
    assert "binary_tensor_data" in connected.get_server_metadata()["extensions"]
    assert "detect" in [model["name"] for model in connected.get_model_repository_index()]
    assert connected.get_model_metadata("detect")["inputs"][0]["datatype"] == "BYTES"
    config = connected.get_model_config("sequence_pool")
    assert config["parameters"]["pooltype"] == {"string_value": "AVERAGE"}
    with pytest.raises(InferenceServerException, match=r"\[400\] sigmoid: missing input X"):
        connected.infer("sigmoid", [])
    [stats] = connected.get_inference_statistics("sigmoid")["model_stats"]
    assert stats["inference_stats"]["fail"]["count"] == 1
    with pytest.raises(InferenceServerException, match="change or remove its folder"):
        connected.load_model("softmax")


def test_shared_memory(connected):
    key = f"/lodserve-test-rest-{os.getpid()}"
    region = shared_memory.create_shared_memory_region("both", key, 16)
    try:
        shared_memory.set_shared_memory_region(region, [np.float32([7, 7])])
        connected.register_system_shared_memory("both", key, 16)
        x, out = triton.InferInput("X", [2], "FP32"), triton.InferRequestedOutput("Out")
        x.set_shared_memory("both", 8)
        out.set_shared_memory("both", 8, offset=8)
        connected.infer("softmax", [x], outputs=[out])
        found = shared_memory.get_contents_as_numpy(region, np.float32, [4]).tolist()
        assert found == [7, 7, 0.5, 0.5]
        connected.unregister_system_shared_memory()
        assert connected.get_system_shared_memory_status() == []
    finally:
        shared_memory.destroy_shared_memory_region(region)


@pytest.fixture(scope="module")
def raw_export(tmp_path_factory, workloads):
    pipelines = tmp_path_factory.mktemp("raw")
    init("--raw", workloads / "yolo/segment.onnx", pipelines / "yolo")
    with Server("--pipelines", pipelines, "--http-port", 0) as server:
        yield server


@pytest.mark.parametrize("module", [triton, tritonclient.grpc])
def test_the_calls_of_ultralytics_triton_backend(raw_export, workloads, module):
    """It reads the config, sends one image for the first input, and asks for every output."""
    is_rest = module is triton
    address = raw_export.http_url.removeprefix("http://") if is_rest else raw_export.address
    with module.InferenceServerClient(address) as client:
        if is_rest:
            config = client.get_model_config("yolo")
        else:
            config = client.get_model_config("yolo", as_json=True)["config"]
        metadata = ast.literal_eval(config["parameters"]["metadata"]["string_value"])
        assert metadata["task"] == "segment"
        assert list(ast.literal_eval(metadata["names"]).values()) == stored(workloads, "segment")[0]
        # It has no dtype for a listed LoD level, and would take one for a result.
        [port], names = config["input"], sorted(output["name"] for output in config["output"])
        assert (port["data_type"], names) == ("TYPE_FP32", ["output0", "output1"])

        shape = (1, 3, *ast.literal_eval(metadata["imgsz"]))
        image = {port["name"]: Tensor(np.random.default_rng(0).random(shape, np.float32))}
        outputs = [module.InferRequestedOutput(name) for name in names]
        result = client.infer(**call_of("yolo", image, {}, module), outputs=outputs)
    with Client(raw_export.address) as own:
        expected = own.run("yolo", image)
    for name in names:
        np.testing.assert_array_equal(result.as_numpy(name), expected[name].data)


def test_the_examples_in_the_manual_run(server, capsys):
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code.replace(".grpc", ".http").replace("localhost:8001", server.rest), {})
    assert capsys.readouterr().out == "[[6.0], [9.0]]\n"
    command = re.search(r"```sh\n(curl .*?)```", page, re.DOTALL)[1]
    reply = subprocess.check_output(["sh", "-c", command.replace("localhost:8000", server.rest)])
    out, lod = json.loads(reply)["outputs"]
    assert (out["data"][3:], lod["data"]) == ([0.5, 0.5], [0, 3, 5])
