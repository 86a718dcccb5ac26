"""The shipped configuration, in a real HAProxy, in front of real servers."""

import contextlib
import socket
import subprocess
from pathlib import Path

from support.fleet import kill_one_and_restart_another, silence_one, three_servers
from support.server import wait_until

CONFIG = Path(__file__).parents[2] / "deploy/haproxy/haproxy.cfg"


def configured(bind, addresses):
    text = CONFIG.read_text().replace("127.0.0.1:8000", bind)
    for number, address in enumerate(addresses, 1):
        text = text.replace(f"box{number}.example:8001", address)
    assert ".example" not in text
    return text


@contextlib.contextmanager
def haproxy(servers, folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = folder / "haproxy.cfg"
        config.write_text(configured(f"fd@{listener.fileno()}", [s.address for s in servers]))
        command, log = ["haproxy", "-f", config], folder / "haproxy.log"
        with (
            log.open("w") as output,
            subprocess.Popen(command, stderr=output, pass_fds=[listener.fileno()]) as process,
        ):
            try:
                wait_until(lambda: log.read_text().count("check passed") >= len(servers))
                yield f"127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


def test_killing_one_server_and_restarting_another_fails_no_call(tmp_path):
    with three_servers() as servers, haproxy(servers, tmp_path) as address:
        kill_one_and_restart_another(address, servers)


def test_a_silent_server_fails_no_call(tmp_path):
    with three_servers() as servers, haproxy(servers, tmp_path) as address:
        silence_one(address, servers)


def test_haproxy_rejects_a_typo(tmp_path):
    config = tmp_path / "haproxy.cfg"
    text = configured("127.0.0.1:8000", ["127.0.0.1:8001"] * 3)
    for content, code in (text, 0), (text.replace("balance ", "balanse "), 1):
        config.write_text(content)
        assert subprocess.run(["haproxy", "-c", "-f", config]).returncode == code
