"""The shipped configuration, in a real HAProxy."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

from support.server import wait_until

CONFIG = Path(__file__).parents[2] / "deploy/haproxy/haproxy.cfg"


def configured(bind, addresses):
    text = CONFIG.read_text().replace("127.0.0.1:8000", bind)
    for number, address in enumerate(addresses, 1):
        text = text.replace(f"box{number}.example:8001", address)
    assert ".example" not in text
    return text


@contextlib.contextmanager
def haproxy(servers, folder, env=None):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = folder / "haproxy.cfg"
        config.write_text(configured(f"fd@{listener.fileno()}", [s.address for s in servers]))
        command, log = ["haproxy", "-f", config], folder / "haproxy.log"
        with (
            log.open("w") as output,
            subprocess.Popen(
                command, stderr=output, env=os.environ | (env or {}), pass_fds=[listener.fileno()]
            ) as process,
        ):
            try:
                wait_until(lambda: log.read_text().count("check passed") >= len(servers))
                yield f"127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()
