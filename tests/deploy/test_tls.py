"""The commands of docs/security.md, and the shipped TLS configurations in the real programs."""

import os
import re
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import lodserve
from lodserve import TLS, Client
from support.certificates import Authority
from support.haproxy import haproxy
from support.server import LODSERVE, Server, wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)[1]
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    return folder / "secrets"


def variables(file, secrets, *, mutual):
    """Those that a deployment gives the server, with or without its lines for mutual TLS."""
    text = (ROOT / "deploy" / file).read_text()
    found = dict(
        re.findall(r'(LODSERVE_(?:TLS|TOKEN|METRICS)\w+)(?:=|: |\n.*value: )"?([^\s"]+)', text)
    )
    if not mutual:
        del found["LODSERVE_TLS_CLIENT_CA"]
    return {name: re.sub("^(/secrets|%d)", str(secrets), value) for name, value in found.items()}


def identity(secrets):
    return TLS(ca=secrets / "ca.crt", cert=secrets / "client.crt", key=secrets / "client.key")


def call(address, **options):
    with Client(address, **options) as client:
        assert client.run("softmax", {"X": [1]})["Out"].data == 1


@pytest.mark.parametrize("file", ["systemd/tls.conf", "kubernetes/with-tls/daemonset.yaml"])
def test_the_deployments_agree(secrets, file):
    assert variables(file, secrets, mutual=True) == variables(
        "compose.tls.yaml", secrets, mutual=True
    )


@pytest.mark.parametrize("mutual", [False, True])
def test_haproxy_asks_for_what_the_servers_do(secrets, tmp_path, mutual):
    env = {"LODSERVE_SECRETS": str(secrets), **({"LODSERVE_MUTUAL_TLS": "1"} if mutual else {})}
    anonymous, token = TLS(ca=secrets / "ca.crt"), secrets / "tokens"
    with (
        Server(env=variables("compose.tls.yaml", secrets, mutual=mutual)) as server,
        haproxy([server] * 3, tmp_path, env) as address,
    ):
        tls = identity(secrets) if mutual else anonymous
        call(address, tls=tls, token=token)
        with pytest.raises(lodserve.UnauthenticatedError):
            call(address, tls=tls)
        foreign = Authority(tmp_path).issue("foreign")
        strangers = [anonymous, TLS(ca=anonymous.ca, cert=foreign[0], key=foreign[1])]
        for stranger in [None, *(strangers if mutual else [])]:
            with pytest.raises(lodserve.UnavailableError):
                call(address, tls=stranger, token=token)


def test_prometheus_scrapes_and_the_images_health_check_passes(secrets, tmp_path):
    env = variables("compose.tls.yaml", secrets, mutual=True)
    with Server("--health-port", 0, env=env) as server:
        call(server.address, tls=identity(secrets), token=secrets / "tokens")

        check = re.search(r'"exec lodserve (health .*)"\]', (ROOT / "Dockerfile").read_text())[1]
        env["LODSERVE_HEALTH_PORT"] = re.search(r"health +\S+:(\d+)", server.output())[1]
        env["LODSERVE_TLS_CA"] = str(secrets / "ca.crt")
        subprocess.run(
            ["sh", "-c", f'"$@" {check}', "sh", *LODSERVE], env=os.environ | env, check=True
        )

        config = tmp_path / "prometheus.yml"
        text = (ROOT / "deploy/prometheus/prometheus-tls.yml").read_text()
        text = text.replace("lodserve:8002", urlsplit(server.metrics_url).netloc)
        config.write_text(text.replace("/secrets", str(secrets)).replace("15s", "1s"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            web = f"127.0.0.1:{free.getsockname()[1]}"
        command = ["prometheus", f"--config.file={config}", f"--web.listen-address={web}"]
        with subprocess.Popen([*command, f"--storage.tsdb.path={tmp_path}/data"]) as prometheus:
            try:
                query = ["promtool", "query", "instant", f"http://{web}", "up == 1"]
                wait_until(lambda: b"lodserve" in subprocess.run(query, capture_output=True).stdout)
            finally:
                prometheus.kill()
