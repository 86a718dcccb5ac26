"""Correct calls through a real server. These also run on the ARM build."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lodserve import AsyncClient, Tensor
from lodserve_kernels import run
from support.golden import CASES, PLAIN_NAMES, assert_same, cases_of, load_case


@pytest.mark.parametrize("name", CASES)
def test_golden_case(client, name):
    case = load_case(name)
    case.check(client.run(case.op, case.inputs, case.attrs))


@pytest.mark.parametrize(("plain", "op"), PLAIN_NAMES.items())
def test_a_name_works_without_its_version(client, plain, op):
    case = cases_of(op)[0]
    case.check(client.run(plain, case.inputs, case.attrs))


def test_a_large_tensor_comes_back_aligned_and_as_in_process(client):
    inputs = {"X": Tensor.from_lengths(np.random.default_rng(0).normal(size=(600, 2000)), [1, 599])}
    out = client.run("softmax", inputs)["Out"]
    assert_same(out, run("softmax", inputs)["Out"])
    assert out.data.flags.aligned


def window(client, index):
    return client.run("crop", {"X": np.arange(200)}, {"offsets": [index], "shape": [1]})


def test_threads_sharing_a_client_each_get_their_own_answer(client):
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda index: window(client, index), range(200))
    assert [result["Out"].data[0] for result in results] == list(range(200))


def test_concurrent_async_calls_each_get_their_own_answer(server):
    async def main():
        async with AsyncClient(server.address) as client:
            return await asyncio.gather(*(window(client, index) for index in range(200)))

    assert [result["Out"].data[0] for result in asyncio.run(main())] == list(range(200))
