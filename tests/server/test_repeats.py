"""A call with the header of an earlier one skips the check, and must inherit nothing else."""

import asyncio

import numpy as np
import pytest

import lodserve
from lodserve import Tensor
from lodserve._messages import decode_reply, encode_request
from lodserve_kernels import run
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.transports.grpc.v1.run_exchange import RunExchange
from support.backend import Link, backend
from support.golden import assert_same

RANDOM = np.random.default_rng(0)


def scores(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: ("softmax", {"X": scores(4, 4)}, {"axis": i // 5 % 2}),
        lambda i: ("softmax", {"X": scores(300, 100)}, {}),
        lambda i: ("softmax", {"X": scores(3, 5, dtype=np.float64)}, {}),
        lambda i: ("softmax", {"X": scores(*[(2, 8), (8, 2)][i // 5 % 2])}, {}),
        lambda i: ("sequence_softmax", {"X": Tensor(scores(9), [[0, i // 5, 9]])}, {}),
        lambda i: ("crop", {"X": scores(30), "Offsets": np.int32([i])}, {"shape": [2]}),
        lambda i: ("crop", {"X": scores(9), "Y": scores(3)}, {"offsets": [i // 5]}),
    ],
)
def test_calls_of_one_size_each_get_their_own_answer(client, make):
    for index in range(20):
        call = make(index)
        assert_same(client.run(*call)["Out"], run(*call)["Out"])


def test_a_bad_call_of_a_known_size_is_still_refused(client):
    for _ in range(5):
        client.run("softmax", {"X": scores(7)}, {"axis": 0})
    with pytest.raises(lodserve.InvalidArgumentError, match="axis"):
        client.run("softmax", {"X": scores(7)}, {"axis": 1})


def test_a_repeated_call_is_not_decoded():
    decoded = []

    class Watched(RunExchange):
        def decode(self):
            decoded.append(self)
            return super().decode()

    async def main():
        with backend() as server:
            for size in range(10):
                request = encode_request("softmax", {"X": np.float32([size, 0])}, None, None)
                exchange = Watched(request, server.settings.limits, RegionAccess(None, ""))
                reply = await server.path.answer(lambda *_, made=exchange: made, Link(request))
                assert decode_reply(reply)["Out"].data[1] == pytest.approx(1 / (1 + np.exp(size)))

    asyncio.run(main())
    assert len(decoded) == 2
