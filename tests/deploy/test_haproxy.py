"""The shipped configuration, in a real HAProxy, in front of real servers."""

import subprocess

from lodserve import Client
from support.fleet import kill_one_and_restart_another, silence_one, three_servers
from support.haproxy import configured, haproxy


def test_killing_one_server_and_restarting_another_fails_no_call(tmp_path):
    with three_servers() as servers, haproxy(servers, tmp_path) as address:
        kill_one_and_restart_another(address, servers)


def test_a_silent_server_fails_no_call(tmp_path):
    with three_servers() as servers, haproxy(servers, tmp_path) as address:
        silence_one(address, servers)


def test_a_session_stays_on_one_server_and_other_calls_do_not(tmp_path):
    with (
        three_servers() as servers,
        haproxy(servers, tmp_path) as address,
        Client(address) as client,
    ):

        def answered_after(session):
            for _ in range(9):
                client.run("softmax", {"X": [1.0]}, session=session)
            return sorted(each.metric("lodserve_requests_total", code="OK") for each in servers)

        assert answered_after("door") == [0, 0, 9]
        assert min(answered_after(None)) > 0


def test_haproxy_rejects_a_typo(tmp_path):
    config = tmp_path / "haproxy.cfg"
    text = configured("127.0.0.1:8000", ["127.0.0.1:8001"] * 3)
    for content, code in (text, 0), (text.replace("balance ", "balanse "), 1):
        config.write_text(content)
        assert subprocess.run(["haproxy", "-c", "-f", config]).returncode == code
