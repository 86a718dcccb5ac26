"""The tests of state that each start servers of their own."""

import socket
import sys
from contextlib import ExitStack

import pytest

import lodserve
from lodserve import Client
from support.certificates import Authority
from support.server import Server, wait_until
from support.state import DAWDLE, frame, log, seen, write_pipelines

# The real server, on which other calls seem to hold the memory after every fifth step.
OFTEN_SHORT_OF_MEMORY = """
import itertools
from lodserve_server.overload.working_memory import Grant, MemoryTakenError

def resize(self, size, what, steps=itertools.count(), resize=Grant.resize):
    if what and not (self.is_load or self.promised) and next(steps) % 5 == 0:
        error = MemoryTakenError("taken")
        error.size = 1
        raise error
    resize(self, size, what)

Grant.resize = resize
import lodserve_server.__main__
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_pipelines(tmp_path_factory.mktemp("state"))


@pytest.fixture
def server(root):
    with Server("--pipelines", root) as running:
        yield running


def test_a_frame_that_starts_over_for_lack_of_memory_is_applied_once_and_in_order(root):
    command = [sys.executable, "-c", OFTEN_SHORT_OF_MEMORY]
    with Server("--pipelines", root, command=command) as server, Client(server.address) as client:
        results = client.stream("log", (frame(n, DAWDLE * (n % 3 == 0)) for n in range(60)))
        assert [*map(seen, results)] == [[*range(n + 1)] for n in range(60)]
        wait_until(lambda: server.metric("lodserve_in_flight_bytes") == 0)


def test_credentials_separate_sessions_and_a_flood_spares_the_others(tmp_path):
    authority, tokens = Authority(tmp_path / "tls"), ["a" * 32, "b" * 32]
    (tmp_path / "tokens").write_text("\n".join(tokens))
    flags = [*authority.server_flags(), "--tls-client-ca", authority.file, "--max-sessions", 12]
    flags += ["--token-file", tmp_path / "tokens", "--pipelines", write_pipelines(tmp_path / "p")]
    one, two = authority.client("one"), authority.client("two")
    with Server(*flags) as server, ExitStack() as stack:
        first, again, other_token, other_certificate, flood = (
            stack.enter_context(Client(server.address, tls=tls, token=tokens[n], retries=0))
            for tls, n in ((one, 0), (one, 0), (one, 1), (two, 0), (two, 1))
        )
        assert log(first, 1, "s") == [1]
        for n in range(9):
            log(flood, 0, str(n))
        with pytest.raises(lodserve.OverloadedError, match=r"its share .*--max-sessions 12"):
            log(flood, 0, "more")
        assert log(other_token, 2, "s") == [2]
        assert log(other_certificate, 3, "s") == [3]
        with pytest.raises(lodserve.OverloadedError, match="no more sessions"):
            log(first, 0, "more")
        assert log(again, 4, "s") == [1, 4]
        assert [*map(seen, flood.stream("log", map(frame, (1, 2))))] == [[1], [1, 2]]


def test_a_session_stays_on_one_server_until_that_is_gone(root, server, monkeypatch):
    port, look_up = server.address.rpartition(":")[2], socket.getaddrinfo

    def two_addresses(host, *words, **options):
        hosts = ["127.0.0.2", "127.0.0.1"] if host == "localhost" else [host]
        return [entry for each in hosts for entry in look_up(each, *words, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", two_addresses)
    flags = "--pipelines", root, "--host", "127.0.0.2", "--port", port
    names = [f"camera {n}" for n in range(24)]
    with Server(*flags) as second, Client([second.address, server.address]) as client:
        with Client(f"localhost:{port}") as by_name:
            for number, each in enumerate([client, by_name, client]):
                assert all(log(each, number, name) == [*range(number + 1)] for name in names)
        moved = second.metric("lodserve_states", kind="session")
        assert 0 < moved < len(names)
        assert second.stop() == 0
        logs = [log(client, 3, name) for name in names]
        assert (logs.count([3]), logs.count([0, 1, 2, 3])) == (moved, len(names) - moved)
        with Server(*flags):
            assert [log(client, 4, name) for name in names] == [[*each, 4] for each in logs]
