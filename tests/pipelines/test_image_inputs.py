"""An image gives the same answer however the caller holds it."""

import asyncio
import io
import mmap
import subprocess
import sys

import grpc
import numpy as np
import pytest
from PIL import Image

from lodserve import AsyncClient, Client, InvalidArgumentError
from lodserve_proto import oip
from lodserve_proto.oip import oip_pb2
from lodserve_server import load_pipeline
from support.images import RGB, RGBA, encoded
from support.pipelines import write_pipeline
from support.server import LODSERVE, Server

PHOTOS = """
batching = { max_size = 8, max_wait_ms = 1 }
inputs.Image = { type = "image", background = [0, 90, 200] }
steps.prepare = { op = "prepare_image", Image = "Image", size = [6, 6] }
outputs.Out = "prepare"
"""
TENSORS = """
inputs.X = "uint8"
steps.same = { python = "steps.py:same", inputs = { x = "X" } }
outputs.Out = "same"
"""
BOXES = """
inputs.Image = "image"
steps.find = { python = "steps.py:find", inputs = { images = "Image" } }
outputs.Out = "find"
"""
FIND = """
import numpy
def find(images):
    return numpy.float32([[0, 1, 1, 1, 2, 2]])
"""
JPEG, PNG = encoded(RGB, "JPEG"), encoded(RGBA, "PNG")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    write_pipeline(root / "photos", PHOTOS)
    write_pipeline(root / "tensors", TENSORS, steps_py="def same(x): return x")
    write_pipeline(root / "boxes", BOXES, steps_py=FIND)
    return root


@pytest.fixture(scope="module")
def server(folder):
    with Server("--pipelines", folder, "--shared-memory") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture
def prepared(client):
    return lambda image: client.run("photos", {"Image": image})["Out"].data


def mapped(data):
    memory = mmap.mmap(-1, len(data))
    memory.write(data)
    return memory


def opened(data):
    return Image.open(io.BytesIO(data))


HOLDERS = {
    "bytearray": bytearray,
    "memoryview": memoryview,
    "mmap": mapped,
    "BytesIO": io.BytesIO,
    "[N]": lambda data: np.frombuffer(data, np.uint8),
    "[1, N]": lambda data: np.frombuffer(data, np.uint8)[None],
    "[N, 1]": lambda data: np.frombuffer(data, np.uint8)[:, None],
    "Pillow": opened,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_file_in_any_holder_gives_what_its_bytes_give(prepared, holder):
    hold = HOLDERS[holder]
    np.testing.assert_array_equal(prepared(hold(JPEG)), prepared(JPEG))
    for files in ([JPEG], [JPEG, JPEG], [JPEG, PNG]):
        np.testing.assert_array_equal(prepared(list(map(hold, files))), prepared(files))
    for mixed in ([hold(JPEG), PNG], [JPEG, hold(PNG)]):
        np.testing.assert_array_equal(prepared(mixed), prepared([JPEG, PNG]))
    np.testing.assert_array_equal(prepared([hold(PNG), RGB])[1:], prepared(RGB))


def test_a_file_in_shared_memory_and_on_the_open_inference_protocol(server, client, prepared):
    with client.shared_array(len(JPEG) + 100, "uint8") as shared:
        shared[: len(JPEG)] = list(JPEG)
        np.testing.assert_array_equal(prepared(shared), prepared(JPEG))
    tensor = {"name": "Image", "datatype": "UINT8", "shape": [1, len(JPEG)]}
    request = oip_pb2.ModelInferRequest(
        model_name="photos", inputs=[tensor], raw_input_contents=[JPEG]
    )
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary(f"/{oip.SERVICE}/ModelInfer")(request.SerializeToString())
    contents = oip_pb2.ModelInferResponse.FromString(reply).raw_output_contents
    assert contents[0] == prepared(JPEG).tobytes()


def test_a_path_in_place_of_a_file_is_explained(prepared):
    with pytest.raises(InvalidArgumentError, match="send a file's bytes, not its path or base64"):
        prepared("cat.jpg")


def test_a_thin_frame_is_still_a_frame(prepared):
    for shape in [(1, 40), (40, 1)]:
        np.testing.assert_allclose(prepared(np.full(shape, 51, np.uint8)), 0.2, rtol=1e-6)


@pytest.mark.parametrize(
    "data",
    [
        *(encoded(RGBA, "PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        encoded(RGB, "PNG", "P", transparency=bytes(range(200))),
        encoded(RGB, "PNG", transparency=tuple(RGB[4, 5].tolist())),
        encoded(RGB[..., 0] * np.uint16(257), "PNG", orientation=5),
        encoded(RGB[..., 0] * np.uint16(257), "PNG", transparency=20 * 257),
        encoded((RGB[..., 0] * np.uint16(257)).astype(">u2"), "TIFF"),
        encoded(RGB[:9, :11], "JPEG", "CMYK", orientation=8),
        encoded(RGB[:9, :11], "JPEG", orientation=6),
        *(encoded(RGBA, kind, orientation=6) for kind in ("TIFF", "WebP", "AVIF", "GIF")),
        *(encoded(RGB, "TIFF", mode) for mode in ("I", "F", "LAB")),
    ],
    ids=lambda data: f"{opened(data).format}-{opened(data).mode}",
)
def test_an_image_object_in_any_mode_gives_what_its_file_gives(prepared, data):
    image = opened(data)
    image.load()
    np.testing.assert_array_equal(prepared(image), prepared(data))


def test_image_objects_in_streams_asyncio_and_in_process(folder, server, client, prepared):
    inputs = {"Image": opened(PNG)}

    async def calls():
        async with AsyncClient(server.address) as other:
            streamed = [result async for result in other.stream("photos", [inputs])]
            return [*streamed, await other.run("photos", inputs)]

    results = [*client.stream("photos", [inputs] * 2), *asyncio.run(calls())]
    results.append(load_pipeline(folder / "photos").run(inputs))
    np.testing.assert_array_equal([result["Out"].data for result in results], [prepared(PNG)] * 5)


def test_another_input_gets_the_numbers_as_they_are(client):
    row = np.frombuffer(JPEG, np.uint8)
    for sent, wanted in [
        (opened(PNG), RGBA),
        (row[None], row[None]),
        (memoryview(JPEG), row),
        ([memoryview(JPEG)] * 2, np.stack([row, row])),
    ]:
        got = client.run("tensors", {"X": sent})["Out"].data
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_the_client_does_not_import_pillow(server):
    code = f"""if True:
        import sys, lodserve
        lodserve.Client("{server.address}").run("photos", {{"Image": bytearray({JPEG})}})
        assert "PIL" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("image", [encoded(RGB[:2, :2], "BMP"), RGB[:2, :2]], ids=["file", "frame"])
def test_a_call_may_have_4096_images(prepared, image):
    np.testing.assert_array_equal(prepared([image] * 4096), prepared(image).repeat(4096, axis=0))


@pytest.mark.parametrize("name", ["photo.avif", "photo.npy"])
def test_the_command_line_draws_on_any_file(server, tmp_path, name):
    data = encoded(RGB, "AVIF", orientation=6)
    (tmp_path / "photo.avif").write_bytes(data)
    np.save(tmp_path / "photo.npy", np.frombuffer(data, np.uint8))
    words = ["call", "boxes", f"Image={name}", "--draw", "out.avif", "--address", server.address]
    subprocess.run([*LODSERVE, *words], cwd=tmp_path, check=True, capture_output=True)
    with Image.open(tmp_path / "out.avif") as drawn:
        assert (drawn.format, drawn.size) == ("AVIF", (48, 64))
