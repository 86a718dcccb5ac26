import asyncio
import inspect
import socket

import numpy as np
import pytest

import lodserve
from lodserve import AsyncClient, Client, Tensor
from support.server import wait_until
from support.slow import slow_call

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 4
SOFTMAX = np.exp(X) / np.exp(X).sum(-1, keepdims=True)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "held",
    [
        X.astype(np.float64),
        X.astype(np.float16),
        X.tolist(),
        X.astype(object),
        np.ma.array(X, mask=False),
        tuple(map(tuple, X.tolist())),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.asfortranarray(X),
        X.astype(">f4"),
        read_only(X.copy()),
        Tensor(X.astype(">f8")),
    ],
)
def test_takes_the_arrays_that_people_hold(client, held):
    out = client.run("softmax", {"X": held})["Out"].data
    assert out.dtype == np.float32
    np.testing.assert_allclose(out, SOFTMAX, rtol=1e-6)


def test_integers_become_floats_and_int64_becomes_int32(client):
    assert client.run("softmax", {"X": [7, 7]})["Out"].data.tolist() == [0.5, 0.5]
    out = client.run("crop", {"X": X, "Offsets": np.uint64([2, 3])}, {"shape": [1, 1]})
    assert out["Out"].data.tolist() == [[2.75]]


@pytest.mark.parametrize("offsets", [(1, 2), np.array([1, 2]), [np.int8(1), 2], range(1, 3)])
def test_takes_the_attributes_that_people_hold(client, offsets):
    out = client.run("crop", {"X": X}, {"offsets": offsets, "shape": (np.int64(1), -1)})
    assert out["Out"].data.tolist() == [[1.5, 1.75]]


def test_returns_the_outputs_asked_for_and_the_stage_timings(client):
    inputs = {"BBoxes": [[[0, 0, 1, 1]]], "Scores": [[[0], [2]]]}
    attrs = {
        "score_threshold": 1,
        "post_threshold": np.float32(0.5),
        "use_gaussian": np.True_,
        "nms_top_k": np.array(5),
        "keep_top_k": 5,
    }
    out = client.run("matrix_nms", inputs, attrs, outputs=["RoisNum"])
    assert {slot: tensor.data.tolist() for slot, tensor in out.items()} == {"RoisNum": [1]}
    assert min(out.timings) > 0
    with pytest.raises(KeyError, match="did you mean 'RoisNum'"):
        out["roisnum"]


def test_describes_targets(client):
    assert {"softmax", "crop"} <= {target.name for target in client.targets()}
    attrs = {attr.name: attr for attr in client.describe("matrix_nms").attrs}
    assert (attrs["keep_top_k"].type, attrs["keep_top_k"].required) == ("int", True)
    assert attrs["gaussian_sigma"].default_value.float_value == 2
    with pytest.raises(lodserve.NotFoundError, match="did you mean 'crop'"):
        client.describe("crp")


def test_the_async_client_mirrors_the_client(server):
    async def main():
        async with AsyncClient(server.address) as client:
            assert await client.health()
            assert (await client.describe("crop")) in await client.targets()
            assert (await client.status()).workers
            with pytest.raises(lodserve.InvalidArgumentError, match="softmax: missing input X"):
                await client.run("softmax", {})
            return await client.run("softmax", {"X": X})

    np.testing.assert_allclose(asyncio.run(main())["Out"], SOFTMAX, rtol=1e-6)
    for name in filter(lambda name: not name.startswith("_"), dir(Client)):
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (Client, AsyncClient))
        if name == "stream":  # Only AsyncClient takes async iterables.
            ours, theirs = (
                signature.replace(
                    parameters=[
                        parameter.replace(annotation=None) if key == "frames" else parameter
                        for key, parameter in signature.parameters.items()
                    ]
                )
                for signature in (ours, theirs)
            )
        assert ours.parameters == theirs.parameters


def test_a_port_without_a_server_is_unavailable():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with Client(address) as client, pytest.raises(lodserve.UnavailableError, match=address):
            client.run("softmax", {"X": X})


@pytest.mark.parametrize(
    "address",
    ["", "http://localhost:8001", "localhost:99999", "a:b", [], None, ("localhost", 8001)],
)
def test_a_bad_address_is_refused(address):
    with pytest.raises(lodserve.InvalidArgumentError, match="localhost:8001"):
        Client(address)


def test_a_closed_client_says_so(server):
    with Client(server.address) as client:
        pass
    with pytest.raises(lodserve.CancelledError, match="closed"):
        client.status()


def test_the_package_exports_exactly_its_public_names():
    assert sorted(lodserve.__all__) == [name for name in dir(lodserve) if not name.startswith("_")]


@pytest.mark.parametrize("timeout", [float("inf"), 10**12, np.float32(30)])
def test_any_number_of_seconds_is_a_timeout(client, timeout):
    assert client.run("softmax", {"X": [1]}, timeout=timeout)["Out"].data == 1


@pytest.mark.parametrize("timeout", ["5", float("nan")])
def test_a_bad_timeout_is_refused(client, timeout):
    with pytest.raises(lodserve.InvalidArgumentError, match="number of seconds"):
        client.run("softmax", {"X": [1]}, timeout=timeout)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ([1, None], "holds None"),
        ([1, "a"], "holds 'a'"),
        ([1, 2**70], f"holds {2**70}"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
    ],
)
def test_an_element_that_cannot_be_sent_is_named(client, held, message):
    with pytest.raises(lodserve.InvalidArgumentError, match=message):
        client.run("softmax", {"X": held})


@pytest.mark.parametrize(
    ("cancel", "error"), [(False, lodserve.CancelledError), (True, asyncio.CancelledError)]
)
def test_closing_fails_a_call_but_cancels_no_task(server, client, cancel, error):
    async def main():
        async with AsyncClient(server.address) as closing:
            call = asyncio.create_task(closing.run(*slow_call()))
            await asyncio.to_thread(wait_until, lambda: client.status().in_flight)
            if cancel:
                call.cancel()
        with pytest.raises(error):
            await call

    asyncio.run(main())
    wait_until(lambda: not client.status().in_flight)
