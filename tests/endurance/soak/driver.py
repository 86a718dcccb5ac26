"""The things that callers do. Each checks its answers and enters them in the ledger."""

import asyncio
import random
from contextlib import suppress

import grpc

from endurance.soak.cases import (
    FACTORS,
    PIPELINES,
    UNKNOWN,
    Answer,
    Cases,
    Native,
    OpenInference,
    Rest,
    replace_model,
)
from endurance.soak.ledger import (
    DROPPED,
    HANDLED,
    HTTP_STARTED,
    RECEIVED,
    REQUESTS,
    SENT,
    STARTED,
    Ledger,
)
from lodserve_proto.v1.inference_pb2 import RunStreamRequest
from support import http_calls
from support.server import PATIENCE_SECONDS

# Methods of Driver, by weight. Streams have 15 to 30 frames, so some 40% of the calls are unary.
STEADY = {"good": 780, "bad": 80, "large": 3, "stream": 44, "reconnect": 3, "reload": 1}
STEADY |= {"by_http": 80}
FICKLE = {"oversized": 1, "cancelled": 50, "expiring": 40, "unsent": 10, "cancelled_stream": 10}
FICKLE |= {"abandoned_http": 10}

_CALLERS = 8
_GIVEN_UP = ("CANCELLED", "DEADLINE_EXCEEDED")
_TOO_LATE = ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")  # The latter if the server foresees it.
_LATEST = RunStreamRequest(latest=True).SerializeToString()
_HURRIED = RunStreamRequest(timeout_seconds=0.001).SerializeToString()


class Caller:
    """One connection, with one thing under way at a time."""

    def __init__(self, address, cases):
        self.cases, self.protocol = cases, cases.protocol
        self._address = address
        self.connect()

    def connect(self):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
        self.channel = grpc.aio.insecure_channel(self._address, options)
        service = f"/{self.protocol.service}/"
        self.unary = self.channel.unary_unary(service + self.protocol.unary)
        self.unary_unsent = self.channel.stream_unary(service + self.protocol.unary)
        self.stream = self.channel.stream_stream(service + self.protocol.stream)


class Driver:
    def __init__(self, server, pipelines, seed):
        self._server = server
        self._rest = Cases(Rest(), seed + 2)
        self.ledger = Ledger()
        self.reloads = 0
        self._pipelines = pipelines
        self._reloading = False
        self._random = random.Random(seed)
        both = [Cases(Native(), seed), Cases(OpenInference(), seed + 1)]
        self.callers = [Caller(server.address, both[index % 2]) for index in range(_CALLERS)]

    async def run(self, weights, until):
        actions, shares = [getattr(self, name) for name in weights], [*weights.values()]

        async def work(caller):
            while self.ledger.calls < until:
                await self._random.choices(actions, shares)[0](caller)

        async with asyncio.TaskGroup() as group:
            for caller in self.callers:
                group.create_task(work(caller))

    async def close(self):
        for caller in self.callers:
            await caller.channel.close()

    async def good(self, caller):
        await self._call(caller, self._random.choice(self._good_cases(caller)))

    async def bad(self, caller):
        await self._call(caller, self._random.choice(caller.cases.bad))

    async def large(self, caller):
        await self._call(caller, self._random.choice(caller.cases.large))

    async def oversized(self, caller):
        """gRPC refuses it, and to the server that looks like a cancellation."""
        case = caller.cases.oversized
        _check(case, await _answer(caller, caller.unary(case.request, timeout=PATIENCE_SECONDS)))
        self._allow_call(caller.protocol.unary)

    async def reconnect(self, caller):
        await caller.channel.close()
        caller.connect()
        await self.good(caller)

    async def reload(self, caller):
        """Rewrites a pipeline, and calls it until the new version answers."""
        if self._reloading:
            return await self.good(caller)
        self._reloading = True
        turn, index = divmod(self.reloads, len(PIPELINES))
        name, version = PIPELINES[index], (turn + 1) % len(FACTORS)
        replace_model(self._pipelines / name, version)
        case = self._random.choice(caller.cases.scaling[name])
        async with asyncio.timeout(PATIENCE_SECONDS):
            while (await self._call(caller, case)).outputs != case.outputs[version]:
                await asyncio.sleep(0.01)
        self.reloads += 1
        self._reloading = False

    async def cancelled(self, caller):
        case = self._fickle_case(caller)
        call = caller.unary(case.request, timeout=PATIENCE_SECONDS)
        await asyncio.sleep(self._moment())
        if call.cancel():
            self._allow_call(caller.protocol.unary, case)
        else:
            self._settle_call(caller, case, await _answer(caller, call))

    async def expiring(self, caller):
        case = self._fickle_case(caller)
        answer = await _answer(caller, caller.unary(case.request, timeout=self._moment()))
        # The server's timer may fire first, and reset the call.
        if answer.code in (*_TOO_LATE, "CANCELLED"):
            self._allow_call(caller.protocol.unary, case)
            for target in (case.target, UNKNOWN):  # Refused once read, or unread.
                self.ledger.allow(REQUESTS, target, "RESOURCE_EXHAUSTED")
            self.ledger.allow(HANDLED, caller.protocol.unary, "ResourceExhausted")
        else:
            self._settle_call(caller, case, answer)

    async def unsent(self, caller):
        """Cancelled after its headers, before its message."""
        call = caller.unary_unsent(timeout=PATIENCE_SECONDS)
        await asyncio.sleep(self._moment())
        assert call.cancel(), "a call ended before it had a request"
        self._allow_call(caller.protocol.unary)

    async def stream(self, caller):
        cases, method = caller.cases, caller.protocol.stream
        pools = self._random.choices(
            [self._good_cases(caller), cases.bad, cases.large],
            [930, 68, 2],
            k=self._random.randint(1, 60),
        )
        frames = [self._random.choice(pool) for pool in pools]
        suffix = self._frame_option(caller, _LATEST)
        call = caller.stream((case.request + suffix for case in frames), timeout=PATIENCE_SECONDS)
        replies = [reply async for reply in call]
        for index, (case, reply) in enumerate(zip(frames, replies, strict=True), 1):
            answer = caller.protocol.decode_frame(reply)
            if suffix and answer.code == "DROPPED" and index < len(frames):
                self.ledger.enter(DROPPED, case.target)
            else:
                _check(case, answer)
                self.ledger.enter(REQUESTS, case.target, case.code)
        self.ledger.calls += len(frames)
        self.ledger.enter(STARTED, method)
        self.ledger.enter(HANDLED, method, "OK")
        self.ledger.enter(RECEIVED, method, count=len(frames))
        self.ledger.enter(SENT, method, count=len(frames))

    async def cancelled_stream(self, caller):
        """Ends by a cancellation or a closed connection, mostly with frames in flight."""
        ledger, method = self.ledger, caller.protocol.stream
        suffix = self._frame_option(caller, _HURRIED)
        call, frames = caller.stream(timeout=PATIENCE_SECONDS), []
        planned = self._random.randint(1, 30)

        async def write():
            with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                for _ in range(planned):
                    frames.append(self._fickle_case(caller, heavy_share=0.03))
                    await call.write(frames[-1].request + suffix)

        writer = asyncio.create_task(write())
        for index in range(self._random.randint(0, planned)):
            answer = caller.protocol.decode_frame(await call.read())
            if not (suffix and answer.code in _TOO_LATE):
                _check(frames[index], answer)
        if self._random.random() < 0.1:
            await caller.channel.close()
            caller.connect()
        call.cancel()
        await asyncio.wait([writer])

        ledger.calls += len(frames)
        for case in frames:
            for code in {case.code, "CANCELLED", *(_TOO_LATE if suffix else ())}:
                ledger.allow(REQUESTS, case.target, code)
        ledger.allow(STARTED, method)
        ledger.allow(HANDLED, method, "Canceled")
        ledger.allow(HANDLED, method, "OK")  # Rarely: gRPC reports it as an end of input first.
        for name in (RECEIVED, SENT):
            ledger.allow(name, method, count=len(frames))

    async def by_http(self, _):
        pools = [self._random.choice(self._rest.good), self._rest.bad, self._rest.large]
        case = self._random.choice(self._random.choices(pools, [90, 9, 1])[0])
        reply = await asyncio.to_thread(http_calls.call, self._server, *case.request)
        _check(case, self._rest.protocol.decode(reply))
        self.ledger.calls += 1
        self.ledger.enter(HTTP_STARTED)
        self.ledger.enter(REQUESTS, case.target, case.code)

    async def abandoned_http(self, _):
        """Closes its connection without reading the reply."""
        case = self._random.choice(self._rest.fickle + 10 * self._rest.fickle_heavy)
        with http_calls.connect(self._server) as connection:
            await asyncio.to_thread(http_calls.send, connection, *case.request)
            await asyncio.sleep(self._moment())
        self.ledger.calls += 1
        self.ledger.allow(HTTP_STARTED)
        for key in (UNKNOWN, "CANCELLED"), (case.target, "CANCELLED"), (case.target, case.code):
            self.ledger.allow(REQUESTS, *key)

    async def _call(self, caller, case):
        answer = await _answer(caller, caller.unary(case.request, timeout=PATIENCE_SECONDS))
        self._settle_call(caller, case, answer)
        return answer

    def _settle_call(self, caller, case, answer):
        _check(case, answer)
        ledger, method = self.ledger, caller.protocol.unary
        ledger.calls += 1
        ledger.enter(REQUESTS, case.target, case.code)
        ledger.enter(STARTED, method)
        ledger.enter(RECEIVED, method)
        ledger.enter(SENT, method, count=int(case.code == "OK"))
        ledger.enter(HANDLED, method, _go_spelling(case.code))

    def _allow_call(self, method, case=None):
        """Without a `case`, no request can have reached the server."""
        ledger = self.ledger
        ledger.calls += 1
        ledger.allow(STARTED, method)
        for code in _GIVEN_UP:
            ledger.allow(REQUESTS, UNKNOWN, code)
            ledger.allow(HANDLED, method, _go_spelling(code))
        if case:
            for code in (case.code, *_GIVEN_UP):
                ledger.allow(REQUESTS, case.target, code)
            ledger.allow(HANDLED, method, _go_spelling(case.code))
            ledger.allow(RECEIVED, method)
            ledger.allow(SENT, method)

    def _good_cases(self, caller):
        """A shape lasts a while, so that the server reuses its plans for other data."""
        return caller.cases.good[self.ledger.calls // 1000 % len(caller.cases.good)]

    def _fickle_case(self, caller, heavy_share=0.15):
        is_heavy = self._random.random() < heavy_share
        return self._random.choice(caller.cases.fickle_heavy if is_heavy else caller.cases.fickle)

    def _frame_option(self, caller, field):
        """For one in four of the streams that have options. Protobuf merges what is appended."""
        return (
            field if isinstance(caller.protocol, Native) and self._random.random() < 0.25 else b""
        )

    def _moment(self):
        """From 0.1 to 20 ms, evenly on a log scale, to hit each stage on any machine."""
        return 1e-4 * 200 ** self._random.random()


async def _answer(caller, call):
    try:
        return caller.protocol.decode(await call)
    except grpc.aio.AioRpcError as error:
        return Answer(error.code().name, message=error.details())


def _check(case, answer):
    if case.code == "OK":
        is_right = answer.outputs in case.outputs
    else:
        is_right = answer.code in (case.code, None) and case.words in answer.message
    assert is_right, f"{case.target}: wanted {case.code} {case.words}, got {answer!r:.300}"


def _go_spelling(code):
    return {"OK": "OK", "CANCELLED": "Canceled"}.get(code) or code.title().replace("_", "")
