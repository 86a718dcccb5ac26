"""JSON in pieces, against Python's own reader and writer."""

import asyncio
import json
import random

import numpy as np
import pytest

from lodserve_kernels.limits import Limits
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor
from lodserve_server.json_tensors import from_json, to_json
from lodserve_server.transports.http import json_reading
from lodserve_server.transports.http.json_reading import read_json
from lodserve_server.transports.http.json_writing import write_json


def finish(coroutine):
    """Returns the result, and how often the event loop ran meanwhile."""

    async def count():
        task, turns = asyncio.ensure_future(coroutine), -1
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        return task.result(), turns

    return asyncio.run(count())


def read(text, claim=int, **limits):
    text = text.encode() if isinstance(text, str) else text
    return finish(read_json(text, Limits(**limits), claim))[0]


def write(value, **limits):
    return b"".join(finish(write_json(value, Limits(**limits), int))[0])


def plain(value):
    return json.loads(json.dumps(value, default=np.ndarray.tolist))


def random_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 3)
    if kind == 0:
        return rng.choice([None, True, False, -7, 2**63 - 1, 0.1, -1e-300])
    if kind in (1, 2):
        return "".join(rng.choices('a,:[]{}"\\\né😀 ', k=rng.choice([0, 3, 300])))
    if kind == 3:
        shape = rng.choice([(300,), (100, 3), (2, 200), (2, 2, 70), (3, 0)])
        return (np.arange(np.prod(shape)).reshape(shape) * rng.choice([1, 0.5])).tolist()
    if kind == 4:
        return {f'"{n}:': random_value(rng, depth + 1) for n in range(rng.randrange(4))}
    return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]


@pytest.mark.parametrize("piece", [64, 701])
def test_pieces_read_what_python_reads_and_refuse_what_it_refuses(piece, monkeypatch):
    monkeypatch.setattr(json_reading, "PIECE", piece)
    rng = random.Random(piece)
    for _ in range(60):
        value = [random_value(rng)]
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        assert plain(read(text)) == value
        at = rng.randrange(len(text))
        broken = text[:at] + rng.choice(["", ",", "]", "[", '"', "}", ":"]) + text[at + 1 :]
        try:
            expected = json.loads(broken)
            json.dumps(expected, ensure_ascii=False).encode()
        except ValueError:
            with pytest.raises(InvalidArgumentError):
                read(broken)
        else:
            assert plain(read(broken)) == expected


LONG = "1," * 40_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 40 + "]" * 40, "nested more than 32"),
        ("[" * 5000 + "]" * 5000, "nested more than 32"),
        ("[" * 100_000, "nested more than 32"),
        ('{"a": 1, "a": 2}', "the key 'a' appears 2 times"),
        (f'{{"a": [{LONG}1], "a": 2}}', "the key 'a' appears twice"),
        (f"[{LONG}]", "remove the comma"),
        (f"[{LONG}1] x", "found 'x'"),
        (f"[{LONG}1", "ends too soon"),
        ("9" * 5000, "not valid JSON"),
        ('"\\ud800"', "surrogates"),
        ("", "it is empty"),
    ],
    ids=range(11),
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(text)


@pytest.mark.parametrize("count", [1, 200, 40_000])
def test_a_tensor_means_the_same_at_any_size(count):
    def tensor(dtype, *items):
        return from_json(read(json.dumps({"dtype": dtype, "data": [*items] * count}))).data

    assert tensor("int64", 2**63 - 1, -1)[-2:].tolist() == [2**63 - 1, -1]
    assert tensor("uint64", 2**64 - 1, 1)[-2:].tolist() == [2**64 - 1, 1]
    assert tensor("string", "NaN")[-1] == "NaN"
    np.testing.assert_equal(tensor("float32", 1, "NaN", -np.inf)[-3:], [1, np.nan, -np.inf])
    for dtype, item in [("int64", 10**30), ("int32", 0.5), ("uint8", 256), ("float32", True)]:
        with pytest.raises(InvalidArgumentError, match=dtype):
            tensor(dtype, 1, item)


def test_memory_is_bounded_and_claimed():
    claims = []
    assert read(f"[{LONG}1]", claims.append).nbytes <= sum(claims)
    with pytest.raises(TooLargeError, match="--max-values"):
        read(f"[{LONG}1]", max_values=40_000)
    with pytest.raises(TooLargeError, match="--max-strings"):
        read("[" + "{}," * 80_000 + "{}]", max_strings=10)
    with pytest.raises(TooLargeError, match="--max-message-size"):
        write(np.zeros((10**12, 0)), max_message_size=10**6)


@pytest.mark.parametrize(
    "data",
    [
        np.array(1.5),
        np.array([np.nan, np.inf, -np.inf, 1], np.float16),
        np.arange(60_000).reshape(2, 3, -1).T.copy(),
        np.arange(60_000).reshape(2, -1) > 7,
        np.zeros((2, 0, 3)),
        np.zeros((0, 3)),
        np.array([["a\0", 'é"'], ["", "😀" * 100_000]], object),
        np.array([b"", bytes(range(256)) * 1000], object),
    ],
)
def test_arrays_are_written_as_call_writes_them(data):
    assert json.loads(write({"data": data})) == {"data": to_json(Tensor(data))["data"]}


def test_float32_is_short_and_exact():
    assert write(np.float32([0.1, 0.8])) == b"[0.1,0.8]"
    data = np.random.default_rng(0).integers(0, 0x7F800000, 50_000, np.uint32).view(np.float32)
    np.testing.assert_array_equal(read(write(data)).astype(np.float32), data)


@pytest.mark.parametrize("value", [np.arange(300_000), "x" * 2_000_000], ids=["numbers", "text"])
def test_the_loop_runs_during_long_json_only(value):
    pieces, turns = finish(write_json(np.array(value, getattr(value, "dtype", "O")), Limits(), int))
    assert turns > 15
    assert finish(read_json(b"".join(pieces), Limits(), int))[1] > 15
    assert finish(read_json(b"[1, 2]", Limits(), int))[1] == 0
