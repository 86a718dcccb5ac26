"""What every HTTP route shares: errors, limits, deadlines, fair shares, metrics and stopping."""

import gzip
import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
import zlib
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from support.http_calls import call, connect, curl, head, receive, send, tensor_body
from support.memory import peak_resident
from support.metrics import documented_metrics, exported_metrics
from support.pipelines import write_pipeline
from support.server import DEFAULTS, LODSERVE, Server, wait_until

MIB = 1 << 20
RUN = "/v1/run/held"
ZERO = tensor_body([0])
JSON = {"Content-Type": "application/json"}
# A call of NUMBER leaves NUMBER.started, waits for NUMBER.go, and then adds itself to `finished`.
HELD = """
    inputs.X = "float32"
    steps.wait = { python = "steps.py:wait", inputs.x = "X" }
    steps.finish = { python = "steps.py:finish", inputs.x = "wait" }
    outputs.Out = "finish"
"""
STEPS = """
import pathlib, time
root = pathlib.Path(__file__).parents[1]

def wait(x):
    if (number := int(x.data.flat[0])) > 0:
        (root / f"{number}.started").touch()
        while not (root / f"{number}.go").exists():
            time.sleep(0.005)
    time.sleep(0.005 * (number < 0))
    return x

def finish(x):
    with (root / "finished").open("a") as file:
        print(int(x.data.flat[0]), file=file)
    return x
"""


def start(root, *flags):
    write_pipeline(root / "held", HELD, steps_py=STEPS)
    server = Server("--http-port", 0, "--pipelines", root, "--cores", first_core(), *flags)
    server.root = root
    return server


def first_core():
    return min(os.sched_getaffinity(0))


def checked(server):
    with server:
        yield server
        wait_until(lambda: server.metric("lodserve_in_flight_bytes") == 0)
        assert server.stop() == 0
        assert "Traceback" not in server.output(), server.output()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    flags = "--max-message-size", "2MiB", "--max-queue", 8, "--max-connections", 16
    yield from checked(start(tmp_path_factory.mktemp("site"), *flags))


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    flags = "--client-timeout", 0.5, "--idle-timeout", 1
    yield from checked(start(tmp_path_factory.mktemp("impatient"), *flags))


def hold(server, number, headers=None):
    """Returns the connection of a call that holds the one worker."""
    connection = send(connect(server), RUN, tensor_body([number]), headers)
    wait_until((server.root / f"{number}.started").exists)
    return connection


def release(server, number):
    (server.root / f"{number}.go").touch()


def finished(server):
    """The calls that ran to their end. One more call shows that the worker is done with them."""
    wait_until(lambda: call(server, RUN, ZERO).status == 200)
    return [int(line) for line in (server.root / "finished").read_text().split()]


def in_flight(server):
    return server.metric("lodserve_in_flight_requests")


def dropped(server, reason):
    return server.metric("lodserve_dropped_clients_total", reason=reason)


def chunked(*pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (*pieces, b""))


def test_http_is_off_and_unimported_unless_asked_for():
    with Server(command=[sys.executable, "-X", "importtime", *LODSERVE[1:]]) as server:
        assert server.http_url is None
        assert "grpc" in server.output()
        assert "aiohttp" not in server.output()
        assert "transports.http" not in server.output()


def failed_start(*flags, before=""):
    code = f"import sys; {before}from lodserve_server.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", *map(str, flags)]
    done = subprocess.run(command, env=DEFAULTS, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


def test_a_failed_start_names_its_cause(site):
    assert "extra [http]" in failed_start("--http-port", 0, before="sys.modules['aiohttp']=None;")
    assert "another --http-port" in failed_start("--http-port", urlsplit(site.http_url).port)


def test_unknown_routes_and_methods_get_json(site):
    missing = call(site, "/nosuch")
    assert (missing.status, missing.json["code"]) == (404, "NOT_FOUND")
    assert "/nosuch" in missing.error
    wrong = call(site, RUN, method="DELETE")
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")
    assert "takes POST" in wrong.error
    assert call(site, "/v1/run/nosuch", ZERO).status == 404


def test_a_connection_serves_many_calls_and_heads(site):
    with connect(site) as connection:
        whole = receive(send(connection, "/v1/targets"))
        bare = receive(send(connection, "/v1/targets", method="HEAD"), "HEAD")
        assert (bare.status, int(bare.headers["Content-Length"])) == (200, len(whole.body))
        assert receive(send(connection, "/nosuch", ZERO)).status == 404
        assert receive(send(connection, RUN, ZERO)).json["outputs"]["Out"]["data"] == [0]


def test_the_request_id_is_echoed_and_logged(site):
    reply = call(site, "/v1/run/nosuch", ZERO, {"X-Request-Id": "cam2-881"})
    assert reply.headers["X-Request-Id"] == "cam2-881"
    wait_until(lambda: "request_id=cam2-881" in site.output())


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"GET http://localhost:port/ HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (b"GET http://[/ HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (b"GET /\xff%ff%0a HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: \xff\r\n\r\n", (400, 404)),
        (b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n", 404),
        (b"OPTIONS * HTTP/1.1\r\nHost: localhost\r\n\r\n", 404),
        (head("POST", RUN, {"Content-Length": "-1"}), 400),
        (head("POST", RUN, {"Content-Length": 1, "Transfer-Encoding": "chunked"}), 400),
        (head("POST", RUN, {"Authorization": "Bearer secret\0"}), 400),
        (head("GET", "/" + "a" * 20_000, {}), 413),
        (head("POST", RUN, {"Cookie": "a" * 20_000}) + bytes(4 * MIB), 413),
        (head("GET", "/", {f"X-{n}": 1 for n in range(200)}), 413),
        (head("GET", "/", {f"X-{n}": "a" * 15_000 for n in range(90)}), 413),
    ],
    ids=range(15),
)
def test_malformed_requests_get_json(site, request_bytes, status):
    with connect(site) as connection:
        connection.sendall(request_bytes)
        reply = receive(connection)
    assert reply.status in (status if isinstance(status, tuple) else [status])
    assert reply.error.isprintable()
    assert "secret" not in reply.error + site.output()


def test_a_malformed_chunk_is_refused_at_once(site):
    with connect(site) as connection:
        connection.sendall(
            head("POST", RUN, {"Transfer-Encoding": "chunked", "Expect": "100-continue"})
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(b"2\r\n{}\r\nzz\r\n")
        reply = receive(connection)
    assert (reply.status, "not valid HTTP" in reply.error) == (400, True)


def test_a_malformed_request_behind_a_good_one_costs_it_nothing(site):
    with hold(site, 20) as connection:
        connection.sendall(b"hello\r\n\r\n")
        release(site, 20)
        replies = b"".join(iter(lambda: connection.recv(MIB), b""))
    assert replies.startswith(b"HTTP/1.1 200")
    assert b"not valid HTTP" in replies


def test_curl_sends_nothing_of_a_body_that_is_too_large(site, tmp_path):
    file, options = tmp_path / "body", ["-H", "Content-Type: application/json"]
    options += ["--expect100-timeout", 100, "--data-binary", f"@{file}", site.http_url + RUN]
    file.write_bytes(ZERO.ljust(2 * MIB + 1))
    body, facts = curl(*options)
    assert (facts["http_code"], facts["size_upload"]) == (413, 0)
    assert "--max-message-size" in json.loads(body)["error"]
    file.write_bytes(ZERO.ljust(2 * MIB))
    assert curl(*options)[1]["http_code"] == 200


def test_an_offer_of_http2_is_declined(site):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with connect(site) as connection:
        for body in ZERO, ZERO.ljust(MIB), ZERO:
            assert receive(send(connection, RUN, body, offer)).status == 200


def test_a_client_that_sends_everything_first_still_reads_its_refusal(site):
    assert call(site, RUN, bytes(30 * MIB)).status == 413
    assert call(site, "/nosuch", bytes(30 * MIB)).status == 404
    assert call(site, "/v1/status", bytes(MIB + 1), method="GET").status == 413


@pytest.mark.parametrize(("size", "status"), [(2 * MIB, 200), (2 * MIB + 1, 413)])
def test_chunked_and_compressed_bodies_count_by_their_real_size(site, size, status):
    body = ZERO.ljust(size)
    with connect(site) as connection:
        connection.sendall(head("POST", RUN, {"Transfer-Encoding": "chunked", **JSON}))
        connection.sendall(chunked(body[:1], body[1:MIB], body[MIB:]))
        assert receive(connection).status == status
    for encoding, compress in ("gzip", gzip.compress), ("deflate", zlib.compress):
        assert call(site, RUN, compress(body), {"Content-Encoding": encoding}).status == status


def test_a_body_is_not_inflated_past_the_limit(site):
    before = peak_resident(site.process.pid)
    reply = call(site, RUN, gzip.compress(bytes(100 * MIB), 1), {"Content-Encoding": "gzip"})
    assert (reply.status, "inflated" in reply.error) == (413, True)
    assert peak_resident(site.process.pid) < before + 50 * MIB


@pytest.mark.parametrize(
    ("encoding", "body", "words"),
    [
        ("gzip", ZERO, "not valid gzip"),
        ("gzip", gzip.compress(ZERO)[:-3], "cut short"),
        ("deflate", zlib.compress(ZERO) + b"more", "more data"),
        ("br", ZERO, "gzip or deflate"),
    ],
    ids=range(4),
)
def test_bad_compression_is_named(site, encoding, body, words):
    reply = call(site, RUN, body, {"Content-Encoding": encoding})
    assert (reply.status, words in reply.error) == (400, True)


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf", ""])
def test_a_bad_timeout_is_named(site, text):
    reply = call(site, RUN, ZERO, {"Lodserve-Timeout": text})
    assert (reply.status, "Lodserve-Timeout" in reply.error) == (400, True)


def test_a_deadline_stops_the_work_and_keeps_the_connection(site):
    before = site.metric("lodserve_requests_total", target="held", code="DEADLINE_EXCEEDED")
    with hold(site, 1, {"Lodserve-Timeout": 0.5}) as connection:
        assert receive(connection).status == 504
        release(site, 1)
        assert receive(send(connection, RUN, ZERO, {"Lodserve-Timeout": 1e300})).status == 200
    assert 1 not in finished(site)
    after = site.metric("lodserve_requests_total", target="held", code="DEADLINE_EXCEEDED")
    assert after == before + 1


def test_a_disconnect_stops_the_work(site):
    with hold(site, 2), send(connect(site), RUN, tensor_body([-2])):
        wait_until(lambda: in_flight(site) == 2)
    wait_until(lambda: site.metric("lodserve_http_handled_total", status="499") == 2)
    release(site, 2)
    assert not {2, -2} & set(finished(site))
    assert site.metric("lodserve_requests_total", target="held", code="CANCELLED") == 2


def test_a_program_gets_one_share_however_many_connections_it_opens(site):
    with ExitStack() as stack:
        connections = [stack.enter_context(hold(site, 3))]
        for number, agent in [*((-n, "batch") for n in range(30, 36)), (-40, "camera")]:
            connection = stack.enter_context(connect(site))
            connections.append(send(connection, RUN, tensor_body([number]), {"User-Agent": agent}))
            wait_until(lambda: in_flight(site) == len(connections))
        release(site, 3)
        assert {receive(each).status for each in connections} == {200}
    assert [number for number in finished(site) if number <= -30].index(-40) <= 2


def test_a_full_queue_says_when_to_come_back(site):
    with ExitStack() as stack:
        connections = [stack.enter_context(hold(site, 4))]
        connections += [send(stack.enter_context(connect(site)), RUN, ZERO) for _ in range(8)]
        wait_until(lambda: in_flight(site) == 9)
        reply = call(site, RUN, ZERO)
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert "--max-queue" in reply.error
        assert call(site, "/v1/status").status == 200
        release(site, 4)
        assert {receive(each).status for each in connections} == {200}
    finished(site)


def test_silent_connections_give_way(site):
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(site)) for _ in range(20)]
        assert call(site, RUN, ZERO).status == 200
        assert silent[0].recv(1) == b""
        assert site.metric("lodserve_http_connections") <= 16
    wait_until(lambda: site.metric("lodserve_http_connections") == 0)


def test_stalled_uploads_leave_room_for_probes_and_refusals(site):
    with ExitStack() as stack:
        for _ in range(12):
            connection = stack.enter_context(connect(site))
            connection.sendall(head("POST", RUN, {"Content-Length": 9, "Expect": "100-continue"}))
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
        reply = call(site, RUN, ZERO)
        assert (reply.status, "--max-connections" in reply.error) == (429, True)
        assert call(site, "/v2/health/live").status == 200
    finished(site)


def test_clients_that_stall_are_dropped(impatient):
    with ExitStack() as stack:
        silent, in_head, in_body, idle = (stack.enter_context(connect(impatient)) for _ in range(4))
        in_head.sendall(b"POST /v1/run/held HTTP/1.1\r\nHost: loc")
        in_body.sendall(head("POST", RUN, {"Content-Length": 100}) + b"{")
        assert receive(send(idle, RUN, ZERO)).status == 200
        for connection in in_head, in_body:
            reply = receive(connection)
            assert (reply.status, "--client-timeout" in reply.error) == (504, True)
        assert silent.recv(1) == idle.recv(1) == b""
        wait_until(lambda: impatient.metric("lodserve_http_connections") == 0)
    assert dropped(impatient, "slow_request") == 2


def test_a_call_may_run_longer_than_its_connection_may_idle(impatient):
    with hold(impatient, 5) as connection, connect(impatient) as idle:
        assert receive(send(idle, "/v1/status")).status == 200
        assert idle.recv(1) == b""
        release(impatient, 5)
        assert receive(connection).status == 200


def test_a_reply_that_is_not_read_is_dropped(impatient):
    mask = tensor_body([1] * 40, "int64", attrs={"maxlen": 100_000, "out_dtype": 2})
    with connect(impatient) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        send(connection, "/v1/run/sequence_mask", mask)
        wait_until(lambda: dropped(impatient, "unread_reply") == 1)
        wait_until(lambda: impatient.metric("lodserve_in_flight_bytes") == 0)
        wait_until(lambda: impatient.metric("lodserve_http_connections") == 0)


def test_a_long_reply_arrives_whole(site):
    reply = call(
        site,
        "/v1/run/sequence_mask",
        tensor_body([7], "int64", attrs={"maxlen": 200_000, "out_dtype": 2}),
    )
    assert len(reply.body) > MIB // 4
    (mask,) = reply.json["outputs"].values()
    assert mask["data"] == [[1] * 7 + [0] * 199_993]


def test_uploads_that_fill_the_memory_are_cut_off(tmp_path):
    with start(tmp_path, "--max-in-flight-size", "64MiB") as server, ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(6)]
        for connection in connections:
            connection.sendall(head("POST", RUN, {"Content-Length": 60 * MIB}))
        for connection in connections:
            connection.sendall(bytes(45 * MIB))
        reply = receive(connections[-1])
        assert (reply.status, "memory" in reply.error) == (429, True)
        assert dropped(server, "memory") > 0
        stack.close()
        finished(server)


def test_routes_are_counted_under_bounded_labels(site):
    def counts():
        route = {"method": "POST", "route": "/v1/run/{name}"}
        return [
            site.metric("lodserve_http_started_total", **route),
            site.metric("lodserve_http_handled_total", status="200", **route),
            site.metric("lodserve_http_handled_total", route="(unknown)", status="404"),
            site.metric("lodserve_requests_total", target="held", code="OK"),
            site.metric("lodserve_request_duration_seconds_count", target="held"),
        ]

    before = counts()
    call(site, RUN, ZERO)
    call(site, "/v1/run/made-up", ZERO)
    call(site, "/made-up", method="PURGE")
    wait_until(lambda: [b - a for a, b in zip(before, counts(), strict=True)] == [2, 1, 1, 1, 1])
    assert "made-up" not in site.scrape()
    assert "PURGE" not in site.scrape()


def test_the_reference_lists_the_metrics_of_http(site):
    def of_http(metrics):
        return {name: metrics[name] for name in metrics if "_http_" in name}

    call(site, RUN, ZERO)
    assert of_http(documented_metrics()) == of_http(exported_metrics(site)) != {}


def test_the_metrics_port_knows_only_its_own_paths(site):
    base = site.metrics_url.removesuffix("/metrics")
    for path in "/", "/metrics?module=any":
        with urllib.request.urlopen(base + path) as response:
            assert b"lodserve_build_info" in response.read()
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        urllib.request.urlopen(f"{base}/v2/models/nosuch/ready")
    refusal.value.close()


def test_a_stop_finishes_accepted_calls_and_refuses_new_ones(tmp_path):
    with start(tmp_path, "--log-format", "json") as server, hold(server, 1) as running:
        with connect(server):
            server.process.terminate()
            wait_until(lambda: '"stopping"' in server.output())
            reply = call(server, RUN, ZERO)
            assert (reply.status, reply.headers["Connection"]) == (503, "close")
            release(server, 1)
            assert receive(running).status == 200
            assert server.process.wait(60) == 0
        events = [json.loads(line) for line in server.output().splitlines()]
        assert "error" not in [event["level"] for event in events]


def test_a_call_that_outlasts_the_grace_gets_503(tmp_path):
    with start(tmp_path, "--grace", 0.1) as server, hold(server, 1) as running:
        server.process.terminate()
        reply = receive(running)
        assert (reply.status, "--grace" in reply.error) == (503, True)
