"""Unix sockets and shared memory."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import lodserve
import lodserve_kernels
from lodserve import AsyncClient, Client, InvalidArgumentError, NotFoundError, Tensor
from lodserve._messages import decode_reply
from lodserve_proto.oip import oip_pb2
from lodserve_proto.v1.inference_pb2 import RunRequest
from lodserve_server.calls.regions import RegionAccess, Regions, Span
from lodserve_server.settings import Settings
from lodserve_server.transports.grpc.listening import listen_unix
from support.server import LODSERVE, Server

LIMITS = ["--max-shared-regions", 3, "--max-shared-size", "8MiB", "--max-message-size", "2MiB"]
VALUES = np.arange(1024, dtype=np.float32)


@pytest.fixture(scope="module")
def unix(tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    return path


@pytest.fixture(scope="module")
def sharing(unix):
    with Server("--unix", unix, "--shared-memory", *LIMITS) as running:
        yield running
        assert running.stop() == 0
        assert "Traceback" not in running.output()
        assert not unix.exists()


@pytest.fixture
def local(sharing, unix):
    with Client(f"unix:{unix}") as client:
        yield client
        client._call(client._unregister, oip_pb2.SystemSharedMemoryUnregisterRequest())


@pytest.fixture
def file():
    path = Path(f"/dev/shm/test-{secrets.token_hex(8)}")
    path.write_bytes(VALUES.tobytes())
    yield path
    path.unlink(missing_ok=True)


def register(client, key, size=VALUES.nbytes, offset=0, name="r"):
    request = oip_pb2.SystemSharedMemoryRegisterRequest(
        name=name, key=key, offset=offset, byte_size=size
    )
    client._call(client._register, request)


def read(client, count, offset=0, size=None, **fields):
    """The floats that the server finds in the region "r"."""
    span = {"region": "r", "offset": offset, "byte_size": 4 * count if size is None else size}
    x = {"name": "X", "dtype": "DATA_TYPE_FLOAT32", "shape": [count], "shared": span, **fields}
    request = RunRequest(target="transpose", inputs=[x])
    request.attrs["axis"].int_list.values.append(0)
    return decode_reply(client._call(client._run, request.SerializeToString()))["Out"].data


def test_the_command_line_reaches_the_socket(sharing, unix):
    assert f"{sharing.address} and unix:{unix}" in sharing.output()
    said = subprocess.check_output([*LODSERVE, "health", "--address", f"unix:{unix}"], text=True)
    assert "is serving" in said


def test_only_a_stale_socket_is_replaced(local, unix, tmp_path):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "link").symlink_to(unix)
    for path, reason in [
        (unix, "already in use"),
        (tmp_path / "file", "not a socket"),
        (tmp_path / "link", "not a socket"),
        (tmp_path / "missing/s", "No such file"),
        (tmp_path / ("s" * 108), "at most 107 bytes"),
    ]:
        with pytest.raises(lodserve.UnavailableError, match=reason), listen_unix(None, path):
            pass
    assert (tmp_path / "file").read_text() == "kept"
    with Client(f"unix:{unix}") as fresh:
        assert fresh.health()


def test_shared_memory_is_off_by_default(client):
    with pytest.raises(InvalidArgumentError, match="--shared-memory"), client.shared_array(1, "f4"):
        pass
    with pytest.raises(InvalidArgumentError, match="--shared-memory"):
        read(client, 1)


def test_an_array_and_its_views_go_by_reference(local, sharing, client):
    with local.shared_array((3, 50_000), np.float32) as frames:
        frames[:] = np.random.default_rng(0).normal(size=frames.shape)
        before = sharing.metric("lodserve_received_bytes_total")
        for x in (frames, frames[2], Tensor(frames[1, 5:], lod=[[0, 7, 49_995]])):
            op = "sequence_softmax" if isinstance(x, Tensor) else "softmax"
            got, want = local.run(op, {"X": x})["Out"], lodserve_kernels.run(op, {"X": x})["Out"]
            np.testing.assert_array_equal(got.data, want.data)
            np.testing.assert_array_equal(got.lod, want.lod)
        assert 0 < sharing.metric("lodserve_received_bytes_total") - before < 1000
        assert not (Path("/dev/shm") / local._shared.find(frames).region).exists()
        want = lodserve_kernels.run("softmax", {"X": frames})["Out"].data
        np.testing.assert_array_equal(client.run("softmax", {"X": frames})["Out"].data, want)
    np.testing.assert_array_equal(local.run("softmax", {"X": frames})["Out"].data, want)


def test_the_async_client_shares_over_loopback(sharing):
    async def main():
        async with AsyncClient(sharing.address) as client, client.shared_array(4096, "f4") as x:
            x[:] = 7
            streamed = [result async for result in client.stream("softmax", [{"X": x}])]
            return *streamed, await client.run("softmax", {"X": x})

    before = sharing.metric("lodserve_received_bytes_total")
    for _ in range(4):  # More than the limit of regions.
        assert [set(each["Out"].data) for each in asyncio.run(main())] == [{1 / 4096}] * 2
    assert sharing.metric("lodserve_received_bytes_total") - before < 4096


def test_a_stream_names_its_frames(local, sharing):
    before = sharing.metric("lodserve_received_bytes_total")
    with local.shared_array((2, 10_000), np.int32) as ring:
        free = threading.Semaphore(len(ring))

        def frames():
            for turn in range(10):
                free.acquire()
                ring[turn % 2] = turn
                yield {"X": ring[turn % 2]}

        seen = []
        for result in local.stream("crop", frames(), {"offsets": [9999], "shape": [1]}):
            seen += result["Out"].data.tolist()
            free.release()
    assert seen == list(range(10))
    assert sharing.metric("lodserve_received_bytes_total") - before < 10_000


def test_a_repeated_request_reads_the_region_anew(local):
    with local.shared_array(1, np.int32) as start, local.shared_array(8, np.float32) as x:
        for turn in range(20):
            start[0] = x[0] = turn
            out = local.run("crop", {"X": VALUES, "Offsets": start}, {"shape": [1]})
            assert out["Out"].data == turn
            assert local.run("crop", {"X": x}, {"offsets": [0], "shape": [1]})["Out"].data == turn


def test_limits_hold_and_a_dead_client_gives_its_share_back(local, unix):
    with pytest.raises(lodserve.TooLargeError, match="--max-shared-size"):
        local.shared_array(9 << 20, "u1").__enter__()
    script = (
        f"import lodserve; client = lodserve.Client('unix:{unix}')\n"
        "with client.shared_array(7 << 20, 'u1'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as producer:
        assert producer.stdout.readline()
        with pytest.raises(lodserve.OverloadedError, match="other regions have 7 MiB"):
            local.shared_array(2 << 20, "u1").__enter__()
        producer.kill()
    with local.shared_array(3 << 17, "f4") as x:
        with pytest.raises(lodserve.TooLargeError, match="inputs in shared memory take 3 MiB"):
            local.run("crop", {"X": x, "Y": x}, {"offsets": [0]})
        with local.shared_array(1, "u1"), local.shared_array(0, "u1"):  # noqa: SIM117
            with pytest.raises(lodserve.OverloadedError, match="--max-shared-regions 3"):
                local.shared_array(1, "u1").__enter__()


def test_a_shared_array_needs_numbers_and_one_server(local, sharing):
    for shape, dtype in [(2, object), (2, "nothing"), ((2.5,), "f4"), (-1, "f4"), (2, ">f4")]:
        with pytest.raises(InvalidArgumentError, match="shape"):
            local.shared_array(shape, dtype).__enter__()
    with Client([sharing.address] * 2) as both, pytest.raises(InvalidArgumentError, match="one"):
        both.shared_array(1, "f4").__enter__()


def test_a_key_names_a_regular_file_in_the_folder(local, file):
    for key in ("", "/", "..", f"../shm/{file.name}", str(file), f"{file.name}\0"):
        with pytest.raises(InvalidArgumentError, match="directly in /dev/shm"):
            register(local, key)
    other = file.with_suffix(".other")
    with pytest.raises(InvalidArgumentError, match="No such file"):
        register(local, other.name)
    for make, reason in [(lambda p: p.symlink_to(file), "symbolic link"), (os.mkfifo, "regular")]:
        make(other)
        try:
            with pytest.raises(InvalidArgumentError, match=reason):
                register(local, other.name)
        finally:
            other.unlink()


def test_offsets_and_sizes_are_checked(local, file):
    for offset in (1, 2**64 - 1):
        with pytest.raises(InvalidArgumentError, match="exceeds the size"):
            register(local, file.name, offset=offset)
    for _ in range(2):
        register(local, f"/{file.name}", size=40, offset=8)
    with pytest.raises(InvalidArgumentError, match="the name is taken"):
        register(local, file.name)
    assert read(local, 2, offset=32).tolist() == [10, 11]
    for arguments, reason in [
        ({"offset": 33}, "must lie within region 'r'"),
        ({"offset": 2**64 - 1}, "must lie within"),
        ({"size": 12}, "X: the data has 12 bytes"),
        ({"raw_data": bytes(8)}, "use one"),
        ({"float_values": [1, 2]}, "use one"),
    ]:
        with pytest.raises(InvalidArgumentError, match=reason):
            read(local, 2, **arguments)


def test_a_region_that_shrinks_or_vanishes_gives_an_error(local, file):
    register(local, file.name)
    os.truncate(file, 100)
    with pytest.raises(InvalidArgumentError, match="has shrunk"):
        read(local, 1024)
    file.unlink()
    with pytest.raises(NotFoundError, match="was deleted"):
        read(local, 1)
    with pytest.raises(NotFoundError, match="unknown region 'r'"):
        read(local, 1)


def test_a_region_may_shrink_during_calls(local, file):
    os.truncate(file, 1 << 20)
    register(local, file.name, 1 << 20)
    done = threading.Event()

    def resize():
        while not done.wait(0.0001):
            os.truncate(file, 0)
            os.truncate(file, 1 << 20)

    (thread := threading.Thread(target=resize)).start()
    refusals = []
    try:
        for _ in range(100):
            try:
                assert read(local, 1 << 18).size == 1 << 18
            except InvalidArgumentError as error:
                refusals.append(str(error))
    finally:
        done.set()
        thread.join()
    assert all("has shrunk" in refusal for refusal in refusals)
    assert not read(local, 1 << 18).any()


def test_only_local_peers_may_use_a_region(file):
    regions = Regions(Settings(shared_memory=True))
    regions.register("r", file.name, 0, 8)
    span = Span("r", 4, 4)
    for peer in ("unix:", "ipv4:127.0.0.1:9", "ipv6:%5B::1%5D:9", "ipv6:[::ffff:127.0.0.1]:9"):
        assert RegionAccess(regions, peer).read(span) == VALUES[1].tobytes()
    for peer in ("ipv4:192.0.2.1:9", "ipv6:%5Bfe80::1%25eth0%5D:9", "vsock:3:9", "unknown"):
        with pytest.raises(lodserve.UnauthenticatedError, match="loopback"):
            RegionAccess(regions, peer).read(span)
        with pytest.raises(lodserve.UnauthenticatedError):
            RegionAccess(regions, peer).write(span, bytes(4))
    regions.unregister("")


def test_a_large_array_arrives_whole(local):
    with local.shared_array((1 << 20) + 1, np.uint8) as shared:
        shared[:] = np.random.default_rng(0).integers(0, 256, shared.shape)
        out = local.run("crop", {"X": shared}, {"offsets": [0], "shape": [-1]})
        np.testing.assert_array_equal(out["Out"].data, shared)
