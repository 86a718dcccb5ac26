"""How the overload check calls over each transport. A call that fails raises `Unanswered`."""

import asyncio
import re
import subprocess
from contextlib import suppress

import aiohttp
import grpc
import numpy as np

from lodserve._messages import decode_reply, encode_request
from lodserve_proto.codec import TIMINGS_SIZE
from support.h2load import post_with_h2load, run_h2load
from support.raw import RUN
from support.rest import JSON_LENGTH, binary_outputs, binary_request

CALLERS = 8


class Unanswered(Exception):
    """Its text is "busy", "late", or the name of another failure."""


class GrpcSender:
    # The bytes of a call, and how many are kept in flight.
    FLOODS = ((3e5, 3200),)

    def __init__(self, address):
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        options += [("grpc.enable_retries", 0)]
        self._channels = [grpc.aio.insecure_channel(address, options) for _ in range(CALLERS)]
        self._methods = [channel.unary_unary(RUN) for channel in self._channels]

    async def connect(self):
        for channel in self._channels:
            await channel.channel_ready()

    async def close(self):
        for channel in self._channels:
            await channel.close()

    async def send(self, caller, request, timeout):
        try:
            return await self._methods[caller](request, timeout=timeout)
        except grpc.RpcError as error:
            busy = "grpc-retry-pushback-ms" in dict(tuple(error.trailing_metadata()))
            late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            raise Unanswered("busy" if busy else "late" if late else error.code().name) from None

    @staticmethod
    def encode(call):
        return encode_request(*call, None)

    @staticmethod
    def checked(reply, expected):
        """Returns what every right reply begins with."""
        for slot, tensor in expected.items():
            np.testing.assert_array_equal(decode_reply(reply)[slot].data, tensor.data)
        return reply[:-TIMINGS_SIZE]

    @staticmethod
    def flood(server, request, in_flight, seconds):
        """Returns the number of calls, and of those that the server had no room for."""
        flags = [f"-D{seconds * 1000:.0f}ms", f"-c{CALLERS}", f"-m{in_flight // CALLERS}"]
        seen = -server.metric("grpc_server_started_total")
        report = run_h2load(server.address, RUN, request, flags)
        seen += server.metric("grpc_server_started_total")
        ended = int(re.search(r"(\d+) done", report)[1])
        return ended, ended - int(seen)


class HttpSender:
    """Speaks the Open Inference Protocol's binary form."""

    # The first has more connections than the server takes, and the second four times its memory.
    FLOODS = ((3e5, 1000), (24e6, 88))

    def __init__(self, url):
        self._url = url
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def connect(self):
        """A connection is opened whenever a call finds none free."""

    async def close(self):
        await self._session.close()

    async def send(self, caller, request, timeout):
        path, body, headers = request
        headers = headers | {"User-Agent": f"caller {caller}", "Lodserve-Timeout": str(timeout)}
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.post(self._url + path, data=_pieces(body), headers=headers) as got,
            ):
                reply = await got.read()
        except TimeoutError:
            raise Unanswered("late") from None
        except aiohttp.ClientError as error:
            raise Unanswered(type(error).__name__) from None
        if got.status != 200:
            raise Unanswered({429: "busy", 504: "late"}.get(got.status, str(got.status)))
        return reply

    @staticmethod
    def encode(call):
        name, inputs, attrs = call
        body, headers = binary_request(inputs, attrs)
        return f"/v2/models/{name}/infer", body, headers | {"Content-Length": str(len(body))}

    @staticmethod
    def checked(reply, expected):
        outputs = binary_outputs(reply)
        for slot, tensor in expected.items():
            assert outputs[slot] == (list(tensor.data.shape), tensor.data.tobytes()), slot
        return reply

    @staticmethod
    def flood(server, request, in_flight, seconds):
        path, body, headers = request
        flags = ["-n1000000", f"-c{in_flight}"]
        before = [server.metric(name, **labels) for name, labels in _COUNTED]
        # With its own time limit, h2load may never end once the server has closed connections.
        with suppress(subprocess.TimeoutExpired):
            headers = {JSON_LENGTH: headers[JSON_LENGTH]}
            post_with_h2load(server.http_url + path, body, headers, flags, seconds)
        after = [server.metric(name, **labels) for name, labels in _COUNTED]
        refused, calls = map(int, np.subtract(after, before))
        return calls, refused


_COUNTED = [
    ("lodserve_http_handled_total", {"status": "429"}),
    ("lodserve_http_started_total", {"method": "POST"}),
]


async def _pieces(body):
    """aiohttp would copy a large body whole, and hold up the other calls."""
    for start in range(0, len(body), 1 << 18):
        yield memoryview(body)[start : start + (1 << 18)]
