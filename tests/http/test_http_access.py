"""Who may use HTTP: tokens, certificates, origins and host names."""

import re
import ssl

import pytest

from lodserve import Client
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.settings import Settings
from lodserve_server.transports.http.origins import Origins
from lodserve_server.transports.http.responses import ForbiddenError
from support import state
from support.certificates import Authority
from support.http_calls import call, connect, curl, head, receive, send, tensor_body
from support.server import Server, wait_until

RUN = "/v1/run/softmax"
BODY = tensor_body([1, 2])
FRIEND = "https://home.example:8123"
TOKEN = {"Authorization": "Bearer first"}


def context(trusts, identity=None):
    tls = ssl.create_default_context(cafile=trusts.file)
    if identity:
        tls.load_cert_chain(identity.cert, identity.key)
    return tls


@pytest.fixture(scope="module")
def plain():
    flags = "--allowed-origins", f"{FRIEND}/, HTTP://Proxy.example:80"
    with Server("--http-port", 0, *flags) as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    authority, tokens = Authority(root / "ca"), root / "tokens"
    tokens.write_text("first\n")
    flags = [*authority.server_flags(), "--tls-client-ca", authority.file, "--token-file", tokens]
    flags += ["--pipelines", state.write_pipelines(root / "pipelines"), "--client-timeout", 1]
    with Server("--http-port", 0, *flags) as server:
        server.authority, server.tokens, server.identity = authority, tokens, authority.client()
        server.tls = context(authority, server.identity)
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.output(), server.output()


@pytest.mark.parametrize(
    "origin", ["http://evil.example", "null", "", "http://localhost:3000", "https://home.example"]
)
def test_a_foreign_origin_is_refused(plain, origin):
    for method, body in ("POST", BODY), ("OPTIONS", None):
        reply = call(plain, RUN, body, {"Origin": origin}, method)
        assert (reply.status, "--allowed-origins" in reply.error) == (403, True)
        assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1:8000",
        "[::1]:8000",
        "[::ffff:10.0.0.7]",
        "10.0.0.7",
        "localhost:9000",
        "lodserve:8000",
        "pi.local:8000",
        "host.docker.internal:8000",
        "lodserve.edge.svc:8000",
        "lodserve.edge.svc.cluster.local.",
        "proxy.example",
    ],
)
def test_the_console_works_under_a_name_that_no_stranger_controls(plain, host):
    assert call(plain, RUN, BODY, {"Host": host, "Origin": f"http://{host}"}).status == 200
    assert call(plain, "/v1/status", headers={"Host": host}).status == 200


@pytest.mark.parametrize("host", ["evil.example:8000", "localhost.evil.example", "10.0.0.7.nip.io"])
def test_a_rebound_name_is_refused(plain, host):
    for reply in [
        call(plain, RUN, BODY, {"Host": host, "Origin": f"http://{host}"}),
        call(plain, "/v1/status", headers={"Host": host}),
    ]:
        assert reply.status == 403
        assert f"--allowed-origins 'http://{host}'" in reply.error
    assert call(plain, "/v2/health/ready", headers={"Host": host}).status == 200


def test_on_a_network_only_browsers_need_a_known_name():
    origins, host = Origins(Settings(host="0.0.0.0")), {"Host": "box.example.com"}
    assert origins.check({**host, "User-Agent": "curl/8"}, is_open=False) is None
    for sign in [
        {"Origin": "http://box.example.com"},
        {"User-Agent": "Mozilla/5.0"},
        {"User-Agent": "curl/8", "Accept-Language": ""},
    ]:
        with pytest.raises(ForbiddenError, match="rebinding"):
            origins.check(host | sign, is_open=False)


def test_a_star_allows_every_origin():
    headers = {"Host": "box.example.com", "Origin": "null"}
    assert Origins(Settings(allowed_origins="*")).check(headers, is_open=False) == "null"


@pytest.mark.parametrize("text", ["example.com", "https://example.com/page", "null", "http://*.a"])
def test_a_bad_origin_in_the_flag_is_named(text):
    with pytest.raises(InvalidArgumentError, match="--allowed-origins takes"):
        Origins(Settings(allowed_origins=text))


def test_an_allowed_origin_gets_cors_even_on_errors(plain):
    asks = {"Origin": FRIEND, "Access-Control-Request-Method": "POST"}
    preflight = call(plain, RUN, headers=asks, method="OPTIONS")
    assert preflight.status == 204
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
    good, bad = (call(plain, path, BODY, {"Origin": FRIEND}) for path in (RUN, "/v1/run/nosuch"))
    assert (good.status, bad.status) == (200, 404)
    for reply in preflight, good, bad:
        assert reply.headers["Access-Control-Allow-Origin"] == FRIEND
        assert reply.headers["Vary"] == "Origin"


def test_only_open_routes_answer_without_a_token(guarded):
    for headers in {}, {"Authorization": "Bearer wrong-one"}, {"Authorization": "Basic first"}:
        for path, body in (RUN, BODY), ("/v1/status", None), ("/v1/targets", None):
            reply = call(guarded, path, body, headers, tls=guarded.tls)
            assert (reply.status, reply.json["code"]) == (401, "UNAUTHENTICATED")
            assert reply.headers["WWW-Authenticate"].startswith("Bearer")
    assert call(guarded, "/v2/health/ready", tls=guarded.tls).status == 200
    assert call(guarded, RUN, BODY, TOKEN, tls=guarded.tls).status == 200
    wait_until(lambda: "call refused" in guarded.output())
    assert "wrong-one" not in guarded.output()


def test_every_route_but_health_and_the_console_refuses_a_missing_or_wrong_token(guarded):
    # The metrics list every route from the start, so a new one cannot escape this test.
    routes = re.findall(r'http_started_total\{method="(\w+)",route="(.*?)"', guarded.scrape())
    assert ("POST", "/v1/vision/detection") in routes
    unguarded = set()
    for method, route in routes:
        path, body = re.sub(r"\{\w+\}", "softmax", route), BODY if method == "POST" else None
        for headers in {}, {"Authorization": "Bearer wrong-one"}:
            if call(guarded, path, body, headers, tls=guarded.tls).status != 401:
                unguarded.add(route)
    others = {route for route in unguarded if route != "/" and not route.startswith("/console/")}
    assert others == {"/v2/health/live", "/v2/health/ready"}


def test_a_body_without_a_token_is_not_asked_for(guarded):
    with connect(guarded, guarded.tls) as connection:
        connection.sendall(head("POST", RUN, {"Content-Length": 9, "Expect": "100-continue"}))
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_with_credentials_any_name_works_but_no_foreign_origin(guarded):
    headers = {**TOKEN, "Host": "box.example.com", "Origin": "https://box.example.com"}
    assert call(guarded, RUN, BODY, headers, tls=guarded.tls).status == 200
    headers["Origin"] = "https://evil.example"
    assert call(guarded, RUN, BODY, headers, tls=guarded.tls).status == 403


def test_curl_needs_a_certificate_from_the_authority(guarded, tmp_path):
    def status(identity):
        own = ["--cert", identity.cert, "--key", identity.key] if identity else []
        url = f"{guarded.http_url}/v2/health/live"
        return curl("--cacert", guarded.authority.file, *own, url)[1]["http_code"]

    assert guarded.http_url.startswith("https://")
    assert status(guarded.identity) == 200
    assert status(None) == status(Authority(tmp_path).client()) == 0
    assert curl(guarded.http_url.replace("https", "http"))[1]["http_code"] == 0
    wait_until(lambda: "handshake failed" in guarded.output())


def test_a_session_belongs_to_a_certificate_on_either_transport(guarded):
    def log(number, tls):
        body, headers = tensor_body([number, 0], "int64"), {**TOKEN, "Lodserve-Session": "door"}
        return call(guarded, "/v1/run/log", body, headers, tls=tls).json["outputs"]["Out"]["data"]

    assert log(1, guarded.tls) == [1]
    with Client(guarded.address, tls=guarded.identity, token="first") as client:
        assert state.log(client, 2, "door") == [1, 2]
    assert log(3, context(guarded.authority, guarded.authority.client("other"))) == [3]
    assert log(4, guarded.tls) == [1, 2, 4]


def test_stalls_under_tls_are_dropped(guarded):
    mask = tensor_body([1] * 40, "int64", attrs={"maxlen": 100_000, "out_dtype": 2})
    with connect(guarded) as no_handshake, connect(guarded, guarded.tls) as no_reader:
        send(no_reader, "/v1/run/sequence_mask", mask, TOKEN)
        assert no_handshake.recv(1) == b""
        wait_until(lambda: guarded.metric("lodserve_dropped_clients_total", reason="unread_reply"))
        wait_until(lambda: guarded.metric("lodserve_http_connections") == 0)
    assert guarded.metric("lodserve_in_flight_bytes") == 0


def test_certificates_and_tokens_rotate(guarded):
    def certificate():
        with connect(guarded, guarded.tls) as connection:
            return connection.getpeercert(binary_form=True)

    with connect(guarded, guarded.tls) as kept:
        assert receive(send(kept, RUN, BODY, TOKEN)).status == 200
        before, second = certificate(), {"Authorization": "Bearer second"}
        guarded.authority.server_flags()
        guarded.tokens.write_text("first\nsecond\n")
        wait_until(lambda: certificate() != before)
        wait_until(lambda: receive(send(kept, RUN, BODY, second)).status == 200)
