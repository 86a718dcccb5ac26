"""The state of streams and sessions, through real servers."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import lodserve
from lodserve import AsyncClient, Client, Tensor
from lodserve._messages import decode_reply, encode_request
from lodserve_proto import oip
from lodserve_proto.codec import SERVICE
from lodserve_proto.oip import oip_pb2
from lodserve_proto.v1.inference_pb2 import RunStreamRequest
from lodserve_server import load_pipeline
from lodserve_server.calls import sessions, turns
from lodserve_server.context import CallContext, Session
from lodserve_server.settings import Settings
from support.pipelines import write_pipeline
from support.server import LODSERVE, Server, wait_until
from support.state import (
    DAWDLE,
    FAIL_BEFORE,
    FAIL_WITHIN,
    GROW,
    HOLD,
    HOLD_AFTER,
    LOG,
    PASS,
    STEPS,
    TRACK,
    frame,
    log,
    seen,
    write_pipelines,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_pipelines(tmp_path_factory.mktemp("state"))
    write_pipeline(root / "latency", 'threads = "latency"' + LOG, steps_py=STEPS)
    stateless = LOG.replace(":log", ":unordered").replace(", state = true", "")
    write_pipeline(root / "unordered", stateless, steps_py=STEPS)
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = "--max-state-size", "64KiB", "--reload-interval", 0.05
    with Server("--pipelines", root, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture
def two_workers(client):
    if len(client.status().workers) < 2:
        pytest.skip("needs two cores")


def boxes(*lefts):
    return np.array([[0, 0.9, x, 0, x + 40, 40] for x in lefts], np.float32).reshape(-1, 6)


def ids(result):
    return result["TrackIds"].data.tolist()


def test_ids_follow_their_objects_through_a_stream_a_session_and_a_batch(client):
    video = [boxes(5 * n, 500 - 5 * n)[:: -1 if n % 2 else 1] for n in range(6)]
    wanted = [[1, 2], [2, 1]] * 3
    assert [ids(each) for each in client.stream("track", ({"Boxes": v} for v in video))] == wanted
    assert [ids(client.run("track", {"Boxes": v}, session="ü 1")) for v in video] == wanted
    batch = client.run("track", {"Boxes": Tensor.from_sequences([*video, boxes()])})
    assert ids(batch) == np.ravel(wanted).tolist()
    assert batch["TrackIds"].lod[0].tolist() == [0, 2, 4, 6, 8, 10, 12, 12]
    assert batch["Frame"].data.tolist() == list(range(7))


def test_a_state_has_one_owner_and_the_dry_run_is_none(client):
    assert [seen(client.run("log", frame(n))) for n in (1, 2)] == [[1], [2]]
    assert [log(client, n, "ab"[n % 2]) for n in range(4)] == [[0], [1], [0, 2], [1, 3]]
    assert seen(client.run("latency", frame(9), session="a")) == [9]
    for _ in range(2):
        assert [*map(seen, client.stream("log", map(frame, (1, 2))))] == [[1], [1, 2]]
    wait_until(lambda: client.status().stream_states == 0)


def test_a_session_outlives_its_streams_and_connections(server, client):
    async def go_on():
        async with AsyncClient(server.address.replace("127.0.0.1", "localhost")) as other:
            await other.run("log", frame(2), session="c")
            return [seen(each) async for each in other.stream("log", [frame(3)], session="c")]

    assert [*map(seen, client.stream("log", [frame(1)], session="c"))] == [[1]]
    assert asyncio.run(go_on()) == [[1, 2, 3]]
    words = "call", "log", "X=[4,0]", "--session", "c", "--json", "--address", server.address
    printed = subprocess.run([*LODSERVE, *words], capture_output=True, check=True).stdout
    assert "[1, 2, 3, 4]" in json.dumps(json.loads(printed))
    assert server.metric("lodserve_states", kind="session") == client.status().session_states > 0


@pytest.mark.usefixtures("two_workers")
def test_only_a_stateful_step_sees_frames_in_order_and_earlier_steps_overlap(root, client):
    for target, first in (("unordered", 1000), ("log", 1010)):
        frames = [frame(first, HOLD), frame(first + 1), frame(first + 2)]
        with ThreadPoolExecutor() as threads:
            results = threads.submit(list, client.stream(target, frames))
            wait_until((root / f"{first + 2}.passed").exists)
            assert log(client, 7, None) == [7]  # The frames that wait have left their worker.
            (root / f"{first}.go").touch()
            longest = max(map(seen, results.result()), key=len)[-3:]
        assert (longest == sorted(longest)) == (target == "log")
        assert sorted(longest) == [first, first + 1, first + 2]


@pytest.mark.usefixtures("two_workers")
def test_steps_after_the_last_stateful_one_overlap_too(root, client):
    with ThreadPoolExecutor() as threads:
        held = threads.submit(log, client, 20, "after", HOLD_AFTER)
        wait_until((root / "20.started").exists)
        assert log(client, 21, "after") == [20, 21]
        (root / "20.go").touch()
        assert held.result() == [20]


@pytest.mark.parametrize("target", ["log", "latency"])
@pytest.mark.parametrize("latest", [False, True])
def test_frames_that_end_early_release_their_turn(client, target, latest):
    def watch(seed):
        kinds = [PASS, PASS, DAWDLE, DAWDLE, FAIL_BEFORE, FAIL_WITHIN, None]
        actions = [*(kinds[n] for n in np.random.default_rng(seed).integers(7, size=49)), PASS]
        frames = ({"X": [1]} if a is None else frame(n, a) for n, a in enumerate(actions))
        results = list(client.stream(target, frames, latest=latest))
        answered = [each.index for each in results if not (each.error or each.dropped)]
        assert seen(results[-1]) == answered
        assert latest or answered == [n for n, a in enumerate(actions) if a in (PASS, DAWDLE)]

    with ThreadPoolExecutor() as threads:
        list(threads.map(watch, range(3)))


@pytest.mark.usefixtures("two_workers")
def test_a_call_that_is_given_up_releases_its_turn_while_its_step_hangs(root, client):
    async def give_up():
        async with AsyncClient(client._address) as other:
            hung = asyncio.create_task(other.run("log", frame(30, HOLD), session="hung"))
            await asyncio.to_thread(wait_until, (root / "30.started").exists)
            waiting = asyncio.create_task(other.run("log", frame(1031), session="hung"))
            await asyncio.to_thread(wait_until, (root / "1031.passed").exists)
            hung.cancel()
            return seen(await waiting)

    assert asyncio.run(give_up()) == [1031]
    (root / "30.go").touch()
    assert log(client, 32, "hung") == [1031, 32]


def test_concurrent_calls_of_a_session_take_turns(client):
    with ThreadPoolExecutor(8) as threads:
        logs = list(threads.map(lambda n: log(client, n, "many", DAWDLE * (n % 2)), range(24)))
    logs.sort(key=len)
    assert logs == [logs[-1][: n + 1] for n in range(24)]


def test_the_tracker_is_told_of_dropped_and_failed_frames(server):
    def message(rows, **options):
        more = RunStreamRequest(**options).SerializeToString()
        return encode_request("track", {"Boxes": rows}, None, None, more_fields=more)

    # The object moves half its width in each frame, so only a prediction can find it again.
    frames = [message(boxes(20 * n)) for n in range(10)]
    frames += [message([1.0]), message(boxes(20 * 14), skipped=3)]
    with grpc.insecure_channel(server.address) as channel:
        last = decode_reply(list(channel.stream_stream(f"/{SERVICE}/RunStream")(iter(frames)))[-1])
    assert (ids(last), last["Frame"].data.tolist()) == ([1], [14])


def test_with_latest_every_frame_counts_wherever_it_was_dropped(client):
    results = list(client.stream("track", ({"Boxes": boxes(0)} for _ in range(300)), latest=True))
    answered = [each for each in results if not each.dropped]
    assert len(answered) < len(results)
    assert len({each.index - each["Frame"].data[0] for each in answered}) == 1


def test_a_retry_after_a_lost_reply_applies_its_frame_once(server):
    class LostReplyError(grpc.RpcError):
        code, details = (lambda _: grpc.StatusCode.UNAVAILABLE), (lambda _: "")

    def losing_first_replies(request, **options):
        replies.append(route.run(request, **options))
        if len(replies) % 2:
            raise LostReplyError
        return replies[-1]

    with Client(server.address) as client:
        route, replies = client._affinity.route(""), []
        client._affinity._shared = route._replace(run=losing_first_replies)
        assert [log(client, n, "retried") for n in (1, 1, 2)] == [[1], [1, 1], [1, 1, 2]]
    assert len(replies) == 6


def test_a_state_that_grows_too_large_is_emptied(client):
    assert log(client, 1, "large") == [1]
    with pytest.raises(lodserve.TooLargeError, match=r"step log: .*--max-state-size \(64"):
        log(client, 2, "large", GROW)
    assert log(client, 3, "large") == [3]


def test_tritons_sequences_are_sessions(server, client):
    def request(number, **parameters):
        message = oip_pb2.ModelInferRequest(model_name="log")
        message.inputs.add(
            name="X", datatype="INT64", shape=[2], contents={"int64_contents": [number, 0]}
        )
        for name, value in parameters.items():
            field = {bool: "bool", int: "int64", str: "string", float: "double"}[type(value)]
            setattr(message.parameters[f"sequence_{name}"], f"{field}_param", value)
        return message.SerializeToString()

    def numbers(response):
        return np.frombuffer(response.raw_output_contents[0], np.int64).tolist()

    calls = [
        (request(1, id=77, start=True), [1]),
        (request(2, id="x", start=True, end=False), [2]),
        (request(3, id=77), [1, 3]),
        (request(4, id=77, start=True), [4]),
        (request(5, id="x", end=True), [2, 5]),
        (request(6, id="x"), [6]),
        (request(7, id=0), [7]),
    ]
    with grpc.insecure_channel(server.address) as channel:
        infer = channel.unary_unary(
            f"/{oip.SERVICE}/ModelInfer", None, oip_pb2.ModelInferResponse.FromString
        )
        stream = channel.stream_stream(
            f"/{oip.SERVICE}/ModelStreamInfer", None, oip_pb2.ModelStreamInferResponse.FromString
        )
        wanted = [answer for _, answer in calls]
        assert [numbers(infer(message)) for message, _ in calls] == wanted
        replies = stream(message for message, _ in calls)
        assert [numbers(reply.infer_response) for reply in replies] == wanted
        with pytest.raises(grpc.RpcError, match="must be an integer or a string"):
            infer(request(8, id=1.5))
    assert log(client, 9, "77") == [4, 9]


def test_a_reload_keeps_tracks_and_never_gives_an_id_twice(root, client):
    def reload(text):
        before = {each.name: each.version for each in client.status().pipelines}.get("edited")
        write_pipeline(root / "edited", text, steps_py=STEPS)
        wait_until(
            lambda: any(
                p.name == "edited" and p.ready and p.version != before
                for p in client.status().pipelines
            )
        )

    def run(*lefts):
        result = client.run("edited", {"Boxes": boxes(*lefts), **frame(1)}, session="s")
        return ids(result), seen(result)

    text = TRACK.replace("outputs = {", 'outputs = { Out = "after",') + LOG.rpartition("outputs")[0]
    reload(text)
    assert [run(0, 100), run(0, 100)] == [([1, 2], [1]), ([1, 2], [1, 1])]
    reload(text.replace("ids", "renamed"))
    assert run(100, 0) == ([2, 1], [1])
    reload(text.replace('track = "Boxes"', 'track = "Boxes", max_lost_frames = 5'))
    assert run(100, 0) == ([3, 4], [1])


def test_idle_sessions_expire_or_make_room(monkeypatch):
    def use(name, caller="camera"):
        """Returns whether the session had a state."""
        turn = table.take_turn("target", "", CallContext(caller), Session(name))
        return bool(turn.apply("step", count, is_last=True)["Out"].data[0])

    def count(state):
        state.value = 0 if state.value is None else state.value + 1
        return {"Out": Tensor([state.value])}

    now, table = 0, sessions.Sessions(Settings(max_sessions=4, session_timeout=100))
    for module in (sessions, turns):
        monkeypatch.setattr(module, "monotonic", lambda: now)
    assert [use("slow"), use("slow")] == [False, True]
    for now in range(0, 100, 5):
        assert not use(str(now), "flood")
    assert use("slow")
    assert table.ended == {"expired": 0, "evicted": 17}
    now += 101
    assert not use("slow")
    assert (table.usage().sessions, table.ended["expired"]) == (1, 4)


def test_a_loaded_pipeline_has_sessions_too(root):
    pipeline = load_pipeline(root / "log")
    with ThreadPoolExecutor(4) as threads:
        logs = threads.map(lambda n: seen(pipeline.run(frame(n, DAWDLE), session="a")), range(8))
        assert sorted(map(len, logs)) == list(range(1, 9))
    assert seen(pipeline.run(frame(1))) == seen(pipeline.run(frame(1), session="b")) == [1]


@pytest.mark.parametrize("name", ["", 7, "a\n", "x" * 257])
def test_a_bad_name_is_refused(client, name):
    with pytest.raises(lodserve.InvalidArgumentError, match="must be a string of 1 to 256"):
        log(client, 1, name)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (TRACK + "[batching]", "step ids keeps a state for each caller"),
        (TRACK.replace("-1, 6", "-1, 4"), r"step ids: track has shape .* \[-1, 6\]"),
        (TRACK.replace('"Boxes" }', '"Boxes", match_iou = 2 }'), "match_iou = 2.0, but"),
        (TRACK.replace('"Boxes" }', '"Boxes", max_lost = 2 }'), "max_lost_frames"),
        (LOG.replace(":log", ":before"), r"before\(x\) does not fit .*\(x, state\)"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, problem):
    with pytest.raises(lodserve.InvalidArgumentError, match=problem):
        load_pipeline(write_pipeline(tmp_path / "p", text, steps_py=STEPS))
