"""Triton's own client, unmodified. The detector's expected results are model-labelled."""

import asyncio
import queue
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tritonclient.utils import InferenceServerException

from lodserve import Tensor
from support.detect import PHOTOS, install_detect
from support.golden import CASES, load_case
from support.server import PATIENCE_SECONDS, Server
from support.triton import call_of, tensors_of

SOFTMAX = call_of("softmax", {"X": Tensor(np.zeros((2, 4), np.float32))})


@pytest.fixture(scope="module")
def cases():
    return [load_case(name) for name in CASES]


@pytest.fixture
def connected(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def one_by_one(address, calls):
    with triton.InferenceServerClient(address) as client:
        return [client.infer(**call) for call in calls]


def with_asyncio(address, calls):
    async def run():
        async with triton_aio.InferenceServerClient(address) as client:
            return [await client.infer(**call) for call in calls]

    return asyncio.run(run())


def streamed(address, calls):
    """A failure comes as an exception in its place."""
    answers = queue.Queue()
    with triton.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for call in calls:
            client.async_stream_infer(**call, enable_empty_final_response=True)
        return [answers.get(timeout=PATIENCE_SECONDS) for _ in calls]


def streamed_with_asyncio(address, calls):
    async def requests():
        for call in calls:
            yield dict(call)  # tritonclient adds keys to it.

    async def run():
        async with triton_aio.InferenceServerClient(address) as client:
            return [error or result async for result, error in client.stream_infer(requests())]

    return asyncio.run(run())


every_way = pytest.mark.parametrize(
    "send", [one_by_one, with_asyncio, streamed, streamed_with_asyncio]
)


@every_way
def test_the_golden_cases(server, cases, send):
    calls = [
        call_of(case.op, case.inputs, case.attrs) | {"request_id": name}
        for name, case in zip(CASES, cases, strict=True)
    ]
    results = send(server.address, calls)
    assert [result.get_response().id for result in results] == CASES
    for case, result in zip(cases, results, strict=True):
        case.check(tensors_of(result))


@pytest.fixture(scope="module")
def detector(tmp_path_factory, workloads):
    pipelines = tmp_path_factory.mktemp("pipelines")
    install_detect(pipelines, workloads)
    with Server("--pipelines", pipelines) as server:
        yield server


@every_way
def test_the_detect_pipeline(detector, workloads, send):
    photos = Tensor([(workloads / name).read_bytes() for name in PHOTOS])
    call = call_of("detect", {"Image": photos}, {"keep_top_k": 2})
    found = tensors_of(send(detector.address, [call])[0])
    assert [names.tolist() for names in found["Labels"].sequences()] == [
        [b"person"],
        [b"cat"],
        [b"cup", b"diningtable"],
    ]
    np.testing.assert_allclose(found["Out"].data[:, 1], [0.809, 0.830, 0.783, 0.647], atol=6e-4)


@pytest.mark.parametrize("send", [streamed, streamed_with_asyncio])
def test_a_failed_request_leaves_the_stream_open(server, send):
    before, failed, after = send(server.address, [SOFTMAX, SOFTMAX | {"model_name": "x"}, SOFTMAX])
    assert "unknown target 'x'" in failed.message()
    assert before.as_numpy("Out").tolist() == after.as_numpy("Out").tolist() == [[0.25] * 4] * 2
    assert after.get_response().parameters["triton_final_response"].bool_param


def test_the_options_meant_for_triton_are_ignored(connected):
    options = {"sequence_id": 7, "sequence_start": True, "priority": 1, "timeout": 5}
    assert connected.infer(**SOFTMAX, **options, model_version="1").as_numpy("Out").shape == (2, 4)


def test_readiness_and_the_index(connected):
    assert connected.is_server_live()
    assert connected.is_server_ready()
    assert connected.is_model_ready("softmax")
    assert not connected.is_model_ready("softmax", "2")
    assert not connected.is_model_ready("nothing")
    assert "statistics" in connected.get_server_metadata().extensions
    index = connected.get_model_repository_index(as_json=True)["models"]
    assert {"name": "softmax", "version": "1", "state": "READY"} in index
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        connected.load_model("softmax")


def test_metadata_and_config(connected):
    metadata = connected.get_model_metadata("matrix_nms")
    assert [(each.name, each.datatype, each.shape) for each in metadata.outputs[:2]] == [
        ("Out", "FP32", [-1, -1]),
        ("Out.lod.0", "INT64", [-1]),
    ]
    config = connected.get_model_config("sequence_pool", as_json=True)["config"]
    assert config["input"] == [
        {"name": "X", "data_type": "TYPE_FP32", "dims": ["-1"]},
        {"name": "X.lod.0", "data_type": "TYPE_INT64", "dims": ["-1"]},
        {"name": "X.lod.1", "data_type": "TYPE_INT64", "dims": ["-1"], "optional": True},
    ]
    assert config["parameters"]["pooltype"] == {"string_value": "AVERAGE"}


def test_statistics(connected):
    before = connected.get_inference_statistics("softmax").model_stats[0].inference_stats
    connected.infer(**SOFTMAX)
    with pytest.raises(InferenceServerException, match="softmax: missing input X"):
        connected.infer("softmax", [])
    after = connected.get_inference_statistics("softmax").model_stats[0].inference_stats
    assert after.success.count - before.success.count == 1
    assert after.fail.count - before.fail.count == 1
    assert after.compute_infer.ns > before.compute_infer.ns


def test_the_example_in_the_manual_runs(server, capsys):
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code.replace("localhost:8001", server.address), {})
    assert capsys.readouterr().out == "[[6.0], [9.0]]\n"


@pytest.mark.parametrize("step", [1, -1])
def test_the_packages_import_in_either_order(step):
    modules = ["tritonclient.grpc", "lodserve, lodserve_proto.oip.oip_pb2, lodserve_server.server"]
    subprocess.run([sys.executable, "-c", "import " + ", ".join(modules[::step])], check=True)
