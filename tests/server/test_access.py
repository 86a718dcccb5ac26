"""Tokens and TLS, with real certificates."""

import asyncio
import logging
import os
import queue
import re
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

import lodserve
from lodserve import TLS, AsyncClient, Client
from lodserve._credentials import channel_credentials
from lodserve_proto import oip
from lodserve_proto.oip import oip_pb2
from lodserve_proto.v1 import inference_pb2
from lodserve_server.access.policy import exposure, load_access
from lodserve_server.access.tokens import Tokens
from lodserve_server.cli import main
from lodserve_server.metrics.http import MOST_CONNECTIONS
from lodserve_server.settings import Settings
from support.certificates import EXPIRED, Authority
from support.server import LODSERVE, PATIENCE_SECONDS, Server, wait_until

TOKEN, SECOND = "s3cret-first", "s3cret-second"
TINY = "softmax", {"X": [1]}


def rpcs(module, name=None):
    (service,) = module.DESCRIPTOR.services_by_name.values()
    return [(name or service.full_name, method.name) for method in service.methods]


GUARDED = [*rpcs(inference_pb2), *rpcs(oip_pb2, oip.SERVICE), *rpcs(reflection_pb2)]
HEALTH = rpcs(health_pb2)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with every protection. No secret may be in its log at the end."""
    folder = tmp_path_factory.mktemp("access")
    ca, tokens = Authority(folder), folder / "tokens"
    tokens.write_text(f"\ufeff# cameras\r\n {TOKEN} \r\n\n{SECOND}")
    flags = ["--tls-client-ca", ca.file, "--token-file", tokens, "--unix", folder / "s"]
    flags += ["--metrics-tls", "--health-port", 0, "--log-level", "debug"]
    with Server(*ca.server_flags(), *flags) as server:
        server.https = ssl.create_default_context(cafile=ca.file)
        yield SimpleNamespace(
            server=server,
            address=server.address,
            unix=f"unix:{folder}/s",
            probes=re.search(r"^  health +(\S+)", server.output(), re.M)[1],
            ca=ca,
            foreign=Authority(folder / "foreign"),
            tls=ca.client(),
            tokens=tokens,
        )
        told = server.scrape()
        assert server.stop() == 0
        for word in ("s3cret", "PRIVATE KEY", "Traceback", "Handshake failed"):
            assert word not in told + server.output()


def code_of(channel, rpc, authorization=None, *, sends=True):
    """The status of a call that sends an empty message, or else stalls before its first."""
    requests = queue.SimpleQueue()
    for item in (b"", None) if sends else ():
        requests.put(item)
    call = channel.stream_stream("/{}/{}".format(*rpc))(
        iter(requests.get, None),
        metadata=authorization and [("authorization", authorization)],
        timeout=PATIENCE_SECONDS,
    )
    try:
        next(call, None)
        return "OK"
    except grpc.RpcError as error:
        return error.code().name
    finally:
        requests.put(None)
        call.cancel()


def outcome(address, **options):
    """What a new connection gets: an error's class, or None."""
    try:
        with Client(address, **options) as client:
            assert client.run(*TINY)["Out"].data == 1
    except lodserve.LodserveError as error:
        return type(error)


def test_every_rpc_but_health_refuses_a_missing_or_wrong_token_unread(site):
    wrong = [None, "Bearer", TOKEN, f"Basic {TOKEN}", "Bearer # cameras"]
    wrong += [f"Bearer {token}" for token in (TOKEN[:-1], TOKEN + "x", TOKEN.upper())]

    def refusals():
        return site.server.metric("grpc_server_handled_total", grpc_code="Unauthenticated")

    before = refusals()
    with grpc.secure_channel(site.address, channel_credentials(site.tls)) as channel:
        for rpc in GUARDED:
            for given in wrong:
                assert code_of(channel, rpc, given, sends=False) == "UNAUTHENTICATED", rpc
            for given in (f"Bearer {TOKEN}", f"bearer {SECOND}"):
                assert code_of(channel, rpc, given) not in ("UNAUTHENTICATED", "UNAVAILABLE"), rpc
        for method in ("Check", "Watch"):
            for given in (None, "Bearer wrong"):
                assert code_of(channel, (HEALTH[0][0], method), given) == "OK"
    assert refusals() - before == len(GUARDED) * len(wrong)
    served = re.findall(
        r'started_total\{grpc_method="(\w+)",grpc_service="([\w.]+)"', site.server.scrape()
    )
    assert {(service, method) for method, service in served} - set(HEALTH) == set(GUARDED)


def test_both_clients_send_their_token_on_calls_and_streams(site):
    def use(token):
        with Client(site.address, tls=site.tls, token=token) as client:
            assert client.health()
            assert "s3cret" not in f"{vars(client)}"
            (frame,) = client.stream("softmax", [TINY[1]])
            assert "s3cret" not in str(client.status())
            return frame, client.run(*TINY)

    async def use_async(token):
        async with AsyncClient(site.address, tls=site.tls, token=token) as client:
            (frame,) = [each async for each in client.stream("softmax", [TINY[1]])]
            return frame, await client.run(*TINY)

    for attempt in (use, lambda token: asyncio.run(use_async(token))):
        for token in (SECOND, f"{TOKEN}\n", site.tokens):
            assert [result["Out"].data for result in attempt(token)] == [1, 1]
        for token, message in ((None, "needs a token"), ("s3cret-wrong", "not one that")):
            with pytest.raises(lodserve.UnauthenticatedError, match=message) as refusal:
                attempt(token)
            assert "s3cret" not in f"{refusal.value!r} {refusal.value.__cause__!r}"


def test_a_stream_refused_in_the_middle_of_a_write_says_why(site):
    async def use():
        async with AsyncClient(site.address, tls=site.tls) as client:
            for _ in range(20):
                with pytest.raises(lodserve.UnauthenticatedError):
                    await anext(client.stream("crop", [{"X": bytes(1 << 20)}] * 4))

    asyncio.run(use())


@pytest.mark.parametrize(
    ("tls", "advice"),
    [
        (lambda site: TLS(ca=site.ca.file), "give a client certificate"),
        (lambda site: site.ca.client("old", **EXPIRED), "signed the client certificate"),
        (lambda site: site.foreign.client(trusts=site.ca), "signed the client certificate"),
        (lambda site: site.ca.client("wary", trusts=site.foreign), "signed the server's"),
        (lambda site: TLS(**vars(site.tls) | {"server_name": "other.example"}), "call a name"),
        (lambda site: None, "connect with TLS"),
    ],
    ids=["missing", "expired", "foreign", "foreign server", "wrong name", "no TLS"],
)
def test_mutual_tls_refuses_and_the_client_says_what_to_check(site, tls, advice):
    before = site.server.metric("grpc_server_started_total", grpc_method="Run")
    with Client(site.address, tls=tls(site), token=TOKEN) as client:

        def failure():
            with pytest.raises(lodserve.UnavailableError) as refusal:
                client.run(*TINY)
            return str(refusal.value)

        wait_until(lambda: advice in failure())  # The system has many words for a hang-up.
    assert site.server.metric("grpc_server_started_total", grpc_method="Run") == before


def test_a_client_with_tls_never_falls_back(server):
    with (
        Client(server.address, tls=True) as client,
        pytest.raises(lodserve.UnavailableError, match="this port of the server uses TLS"),
    ):
        client.status()


def test_a_list_of_servers_is_checked_against_the_first_name(site):
    by_name = site.address.replace("127.0.0.1", "localhost")
    assert outcome([by_name, site.address], tls=site.tls, token=TOKEN) is None


def test_the_unix_socket_wants_a_token_and_no_tls(site):
    assert outcome(site.unix) is lodserve.UnauthenticatedError
    assert outcome(site.unix, token=TOKEN) is None


def test_the_health_port_serves_only_health(site):
    with Client(site.probes) as client:
        assert client.health()
    with grpc.insecure_channel(site.probes) as channel:
        assert {code_of(channel, rpc, f"Bearer {TOKEN}") for rpc in GUARDED} == {"UNIMPLEMENTED"}


@pytest.mark.parametrize(
    "line",
    [
        "health",
        "status",
        "status --count 1",
        "ops",
        "call softmax X=[1]",
        "bench softmax --duration 0.01",
    ],
)
def test_every_command_connects(site, line):
    def run(*flags, **env):
        words = [*line.split(), "--address", site.address, *map(str, flags)]
        result = CliRunner().invoke(main, words, env={k: str(v) for k, v in env.items()})
        assert "s3cret" not in result.output
        return result

    tls = ["--tls-ca", site.tls.ca, "--tls-cert", site.tls.cert, "--tls-key", site.tls.key]
    assert run(*tls, "--token-file", site.tokens).exit_code == 0
    assert line == "health" or "needs a token" in run(*tls).stderr
    if line == "status":
        variables = {
            "LODSERVE_TOKEN": TOKEN,
            "LODSERVE_TLS_CA": site.tls.ca,
            "LODSERVE_TLS_CLIENT_CERT": site.tls.cert,
            "LODSERVE_TLS_CLIENT_KEY": site.tls.key,
        }
        assert run(**variables).exit_code == 0
        assert run("--address", site.unix, **variables).exit_code == 0
        assert "cannot read the token file" in run("--token-file", TOKEN).stderr


def test_a_failed_handshake_is_one_line_on_the_terminal(site):
    env = {name: value for name, value in os.environ.items() if name != "GRPC_VERBOSITY"}
    command = [*LODSERVE, "health", "--tls", "--address", site.address]
    (line,) = subprocess.run(command, capture_output=True, text=True, env=env).stderr.splitlines()
    assert "signed the server's certificate" in line


def test_stalled_scrapers_block_nobody_and_hold_few_threads(site):
    def threads():
        return len(list(Path(f"/proc/{site.server.process.pid}/task").iterdir()))

    before, url = threads(), urlsplit(site.server.metrics_url)
    assert url.scheme == "https"
    with ExitStack() as stack:
        for number in range(200):
            stalled = stack.enter_context(socket.create_connection((url.hostname, url.port)))
            if number % 20 == 19:
                stalled = site.server.https.wrap_socket(stalled, server_hostname=url.hostname)
                stack.enter_context(stalled).sendall(b"GET /metrics HTTP/1.1\r\n")
        assert "lodserve_queue_depth" in site.server.scrape()
        assert threads() < before + 3 * MOST_CONNECTIONS


def test_everything_rotates_as_a_kubernetes_secret_does(tmp_path):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    for ca, token in (old, TOKEN), (new, SECOND):
        ca.issue("tls")
        ca.file.with_name("tokens").write_text(token)
    (live := tmp_path / "live").symlink_to("old")
    flags = ["--tls-cert", live / "tls.crt", "--tls-key", live / "tls.key", "--metrics-tls"]
    flags += ["--tls-client-ca", live / "ca.crt", "--token-file", live / "tokens"]
    frames = queue.SimpleQueue()
    with (
        Server(*flags) as server,
        Client(server.address, tls=old.client(), token=live / "tokens") as follower,
    ):
        frames.put(TINY[1])
        stream = follower.stream("softmax", iter(frames.get, None))
        assert next(stream)["Out"].data == 1

        (tmp_path / "next").symlink_to("new")
        (tmp_path / "next").replace(live)
        wait_until(lambda: server.output().count("reloaded the") == 2)
        assert outcome(server.address, tls=new.client(), token=SECOND) is None
        assert (
            outcome(server.address, tls=new.client(), token=TOKEN) is lodserve.UnauthenticatedError
        )
        for tls in old.client(trusts=new), TLS(ca=new.file):
            assert outcome(server.address, tls=tls, token=SECOND) is lodserve.UnavailableError
        server.https = ssl.create_default_context(cafile=new.file)
        assert server.scrape()

        # What is open stays open, and a client finds the new token in its file.
        frames.put(TINY[1])
        frames.put(None)
        assert [result["Out"].data for result in stream] == [1]

        def is_accepted():
            with suppress(lodserve.UnauthenticatedError):
                return follower.run(*TINY)

        wait_until(is_accepted)


@pytest.fixture
def files(tmp_path):
    ca = Authority(tmp_path)
    cert, key = ca.issue("tls")
    (tokens := tmp_path / "tokens").write_text(TOKEN)
    return SimpleNamespace(tls_cert=cert, tls_key=key, tls_client_ca=ca.file, token_file=tokens)


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def empty(file):
    file.write_text("\n# nothing\n")


def encrypt(file):
    key = serialization.load_pem_private_key(file.read_bytes(), None)
    cipher = serialization.BestAvailableEncryption(b"passphrase")
    file.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, cipher)
    )


def mismatch(file):
    shutil.copy(Authority(file.with_name("other")).issue("tls")[1], file)


def make_pipe(file):
    file.unlink()
    os.mkfifo(file)


DAMAGE = [
    *[
        (name, Path.unlink, "No such file")
        for name in ("tls_cert", "tls_key", "tls_client_ca", "token_file")
    ],
    *[
        (name, spoil, "PEM form")
        for name in ("tls_cert", "tls_key", "tls_client_ca")
        for spoil in (halve, empty)
    ],
    ("tls_key", encrypt, "is encrypted"),
    ("tls_key", mismatch, "is not the key of"),
    ("token_file", empty, "holds no token"),
    ("token_file", make_pipe, "not a regular file"),
    ("token_file", lambda file: file.write_text(f"a\n{TOKEN} b"), "line 2: a token must"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), DAMAGE)
def test_a_bad_file_stops_a_start_but_not_a_server(files, caplog, name, spoil, message):
    settings, file = Settings(**vars(files)), getattr(files, name)
    with load_access(settings) as access:
        pass  # From here on, only this test looks.
    rotating = access.tokens if name == "token_file" else access.certificates
    good, content = rotating.value, file.read_bytes()
    spoil(file)
    with (
        pytest.raises(lodserve.InvalidArgumentError, match=message) as error,
        load_access(settings),
    ):
        pass
    assert f"--{name.replace('_', '-')} {file}" in str(error.value)
    assert "s3cret" not in str(error.value)

    for _ in range(5):
        rotating.look()
    assert rotating.value is good
    assert [
        record.fields["error"] for record in caplog.records if record.levelno == logging.WARNING
    ] == [str(error.value)]
    file.unlink(missing_ok=True)
    file.write_bytes(content)
    for _ in range(2):
        rotating.look()
    assert rotating.value is not good


def test_half_a_token_is_not_taken(files):
    tokens = Tokens(files.token_file)
    for text in (SECOND[:1], SECOND, SECOND):
        files.token_file.write_text(text)
        tokens.look()
        assert tokens.objection([("authorization", f"Bearer {SECOND[:1]}")])
    assert tokens.objection([("authorization", f"Bearer {SECOND}")]) is None


@pytest.mark.parametrize("name", ["tls_cert", "tls_key", "tls_client_ca", "metrics_tls"])
def test_half_a_setting_is_refused(name):
    with (
        pytest.raises(lodserve.InvalidArgumentError, match="needs --tls-"),
        load_access(Settings(**{name: Path("given")})),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        *[({"host": host}, None) for host in ("127.0.0.2", "localhost", "::1")],
        *[({"host": host}, "no protection") for host in ("0.0.0.0", "::", "192.0.2.1")],
        ({"host": "::", "token_file": "f"}, "clear text"),
        ({"host": "::", "tls_cert": "f"}, "/metrics"),
        ({"metrics_host": "::"}, "/metrics"),
        ({"host": "::", "tls_cert": "f", "metrics_tls": True}, None),
    ],
)
def test_what_is_left_open_gets_a_warning(settings, warning):
    said = exposure(Settings(**settings))
    assert warning in said if warning else said is None


def test_the_warning_is_logged(caplog):
    with load_access(Settings(host="0.0.0.0")):
        assert "no protection" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        lambda files: {"token": ""},
        lambda files: {"token": "s3cret\nx"},
        lambda files: {"token": b"s3cret"},
        lambda files: {"token": Path("s3cret")},
        lambda files: {"tls": "ca.pem"},
        lambda files: {"tls": TLS(ca=b"s3cret")},
        lambda files: {"tls": TLS(ca=files.tls_key)},
        lambda files: {"tls": TLS(cert=files.tls_cert)},
        lambda files: {"tls": TLS(cert=files.tls_cert, key="-----BEGIN s3cret")},
        lambda files: {"tls": TLS(cert=files.tls_client_ca, key=files.tls_key)},
        lambda files: {"retries": -1},
    ],
)
def test_a_client_refuses_bad_options_without_quoting_secrets(server, files, options):
    with pytest.raises(lodserve.InvalidArgumentError) as error:
        Client(server.address, **options(files))
    assert "s3cret" not in str(error.value)
