"""Triton's own client and its shared memory, unmodified."""

import re
import secrets
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image
from tritonclient.utils import (
    InferenceServerException,
    np_to_triton_dtype,
    serialize_byte_tensor,
    shared_memory,
    triton_to_np_dtype,
)

from lodserve import Client, Tensor
from support.detect import PHOTOS, install_detect
from support.golden import CASES, load_case
from support.oip import flattened
from support.server import Server
from support.triton import call_of, tensors_of

SIZE = 16 << 20


class Region:
    """Hands out one piece after another, at odd offsets."""

    def __init__(self, client):
        self.client, self.name, self.end = client, f"test-{secrets.token_hex(8)}", 0
        self.handle = shared_memory.create_shared_memory_region(self.name, f"/{self.name}", SIZE)
        client.register_system_shared_memory(self.name, f"/{self.name}", SIZE)

    def close(self):
        self.client.unregister_system_shared_memory(self.name)
        shared_memory.destroy_shared_memory_region(self.handle)

    def place(self, tensor, size):
        offset = self.end + 1
        self.end = offset + size
        tensor.set_shared_memory(self.name, size, offset)
        return offset

    def input(self, name, data):
        tensor = triton.InferInput(name, data.shape, np_to_triton_dtype(data.dtype))
        raw = serialize_byte_tensor(data) if data.dtype == object else data
        offset = self.place(tensor, len(raw.item()) if data.dtype == object else raw.nbytes)
        shared_memory.set_shared_memory_region(self.handle, [raw], offset)
        return tensor

    def infer(self, model, inputs, attrs):
        """With every input and output in the region. A plain call first tells their sizes."""
        self.end = 0
        call = call_of(model, inputs, attrs)
        plain = self.client.infer(**call).get_response()
        call["inputs"] = [self.input(*item) for item in flattened(inputs).items()]
        call["outputs"] = [triton.InferRequestedOutput(each.name) for each in plain.outputs]
        self.offsets = {
            output.name(): self.place(output, len(raw) + 8)
            for output, raw in zip(call["outputs"], plain.raw_output_contents, strict=True)
        }
        self.result = self.client.infer(**call)
        assert not any(self.get_response().raw_output_contents)
        return tensors_of(self)

    def get_response(self):
        return self.result.get_response()

    def as_numpy(self, name):
        if output := self.result.get_output(name):
            dtype, offset = triton_to_np_dtype(output.datatype), self.offsets[name]
            shape = list(output.shape)
            return shared_memory.get_contents_as_numpy(self.handle, dtype, shape, offset).copy()
        return None


@pytest.fixture(scope="module")
def sharing(tmp_path_factory, workloads):
    pipelines = tmp_path_factory.mktemp("pipelines")
    install_detect(pipelines, workloads)
    with Server("--shared-memory", "--pipelines", pipelines) as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture
def region(sharing):
    with triton.InferenceServerClient(sharing.address) as client, closing(Region(client)) as made:
        yield made


def test_the_golden_cases(region):
    for case in map(load_case, CASES):
        case.check(region.infer(case.op, case.inputs, case.attrs))


def test_the_detect_pipeline(region, workloads):
    photos = Tensor([(workloads / name).read_bytes() for name in PHOTOS])
    found = region.infer("detect", {"Image": photos}, {"keep_top_k": 1})
    assert [each.tolist() for each in found["Labels"].sequences()] == [
        [b"person"],
        [b"cat"],
        [b"cup"],
    ]
    np.testing.assert_allclose(found["Out"].data[:, 1], [0.809, 0.830, 0.783], atol=6e-4)


def test_shared_and_raw_tensors_mix_and_repeat(region):
    for start in range(20):
        region.end = 0
        call = call_of("crop", {"X": Tensor(np.arange(32.0))}, {"shape": [1]})
        call["inputs"].insert(0, region.input("Offsets", np.int32([start])))
        assert region.client.infer(**call).as_numpy("Out").tolist() == [start]

    call = call_of("top_k_v2", {"X": Tensor(np.float32([1, 3, 2]))}, {"k": 1})
    call["outputs"] = [triton.InferRequestedOutput(name) for name in ("Out", "Indices")]
    offset = region.place(call["outputs"][0], 4)
    for _ in range(20):
        shared_memory.set_shared_memory_region(region.handle, [np.float32([0])], offset)
        assert region.client.infer(**call).as_numpy("Indices").tolist() == [1]
        assert shared_memory.get_contents_as_numpy(region.handle, np.float32, [1], offset) == 3


def test_an_output_stays_within_its_bytes(region):
    call = call_of("softmax", {"X": Tensor(np.float32([1, 1]))})
    output = triton.InferRequestedOutput("Out")
    for size, offset, reason in [
        (7, 0, "Out: it takes 8 bytes, but has 7"),
        (8, SIZE - 7, "must lie within"),
        (8, -1, "must lie within"),
        (-8, 16, "must lie within"),
    ]:
        output.set_shared_memory(region.name, size, offset)
        with pytest.raises(InferenceServerException, match=reason):
            region.client.infer(**call, outputs=[output])
    assert not shared_memory.get_contents_as_numpy(region.handle, np.uint8, [SIZE]).any()


def test_both_clients_share_one_registry(region, sharing):
    with Client(sharing.address) as ours, ours.shared_array(5, np.uint8):
        regions = region.client.get_system_shared_memory_status().regions
        assert sorted(each.byte_size for each in regions.values()) == [5, SIZE]
    assert list(region.client.get_system_shared_memory_status().regions) == [region.name]
    region.client.unregister_cuda_shared_memory()
    region.client.unregister_system_shared_memory()
    with pytest.raises(InferenceServerException, match="unknown region"):
        region.client.get_system_shared_memory_status(region.name)


def test_the_extension_is_advertised_only_when_on(region, server):
    assert "system_shared_memory" in region.client.get_server_metadata().extensions
    with triton.InferenceServerClient(server.address) as client:
        assert "system_shared_memory" not in client.get_server_metadata().extensions
        with pytest.raises(InferenceServerException, match="--shared-memory"):
            client.register_system_shared_memory("r", f"/{region.name}", SIZE)


def test_the_example_in_the_manual_runs(sharing, workloads):
    page = (Path(__file__).parents[2] / "docs/local.md").read_text()
    code = re.search(r"```python\n(import tritonclient.*?)```", page, re.DOTALL)[1]
    code = code.replace("/frames", f"/test-{secrets.token_hex(8)}")
    names = {"frame": np.asarray(Image.open(workloads / "chelsea.jpg"))}
    exec(code.replace("localhost:8001", sharing.address), names)
    shared_memory.destroy_shared_memory_region(names["handle"])
    assert names["result"].as_numpy("Labels")[0] == b"cat"
