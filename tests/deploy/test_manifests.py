"""Each file passes its real validator, and the same file with a typo does not."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lodserve_server.settings import Settings

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def deploy(tmp_path):
    """A copy to spoil."""
    return Path(shutil.copytree(DEPLOY, tmp_path / "deploy"))


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stdout + done.stderr)
    return done.stdout


def accepts_but_not_with_typo(validate, file, word, typo):
    validate()
    file.write_text(file.read_text().replace(word, typo))
    with pytest.raises(ValueError, match=typo):
        validate()


@pytest.mark.parametrize(
    ("folder", "file", "word", "typo"),
    [
        ("base", "daemonset.yaml", "readinessProbe", "readynessProbe"),
        ("with-pipelines", "kustomization.yaml", "patches", "pathces"),
        ("with-tls", "daemonset.yaml", "defaultMode", "defualtMode"),
    ],
)
def test_kubernetes(deploy, folder, file, word, typo):
    folder, built = deploy / "kubernetes" / folder, deploy / "built.yaml"

    def validate():
        built.write_text(run("kustomize", "build", folder))
        run(sys.executable, "-m", "kubernetes_validate", "--strict", built)

    accepts_but_not_with_typo(validate, folder / file, word, typo)


@pytest.mark.parametrize(("folder", "protocol"), [("base", "http"), ("with-tls", "https")])
def test_kubernetes_serves_http(folder, protocol):
    built = yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes" / folder))
    specs = {each["kind"]: each.get("spec") for each in built}
    (container,) = specs["DaemonSet"]["template"]["spec"]["containers"]
    assert {"name": "LODSERVE_HTTP_PORT", "value": "8000"} in container["env"]
    assert {"name": "http", "containerPort": 8000} in container["ports"]
    port = {"name": "http", "port": 8000, "targetPort": "http", "appProtocol": protocol}
    assert port in specs["Service"]["ports"]


@pytest.mark.parametrize("name", ["kubernetes/prometheus.yml", "prometheus/prometheus-tls.yml"])
def test_the_scrape_configuration(deploy, name):
    file = deploy / name
    accepts_but_not_with_typo(
        lambda: run("promtool", "check", "config", file), file, "job_name", "job_nmae"
    )


def test_compose(deploy):
    file = deploy / "compose.yaml"
    accepts_but_not_with_typo(
        lambda: run("docker-compose", "-f", file, "config", "--quiet"), file, "ports", "prots"
    )


def test_compose_with_tls(deploy):
    file = deploy / "compose.tls.yaml"
    command = ["docker-compose", "-f", deploy / "compose.yaml", "-f", file, "config", "--quiet"]
    accepts_but_not_with_typo(lambda: run(*command), file, "environment", "enviroment")


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.tls.yaml"]])
def test_compose_publishes_http_on_loopback(files):
    config = run("docker-compose", *(f"--file={DEPLOY / file}" for file in files), "config")
    service = yaml.safe_load(config)["services"]["lodserve"]
    hosts = {port["target"]: port["host_ip"] for port in service["ports"]}
    assert hosts[int(service["environment"]["LODSERVE_HTTP_PORT"])] == "127.0.0.1"


@pytest.mark.parametrize(
    ("file", "word", "typo"),
    [
        ("lodserve.service", "ProtectHome", "ProtectHoem"),
        ("lodserve.service.d/tls.conf", "LoadCredential", "LoadCredentail"),
    ],
)
def test_systemd(deploy, file, word, typo):
    unit = deploy / "systemd/lodserve.service"
    (drop_ins := unit.with_suffix(".service.d")).mkdir()
    shutil.copy(unit.with_name("tls.conf"), drop_ins)
    # It also checks that the program exists.
    unit.write_text(unit.read_text().replace("/opt/lodserve", sys.prefix))
    accepts_but_not_with_typo(
        lambda: run("systemd-analyze", "verify", "--recursive-errors=no", unit),
        unit.parent / file,
        word,
        typo,
    )


def test_systemd_rates_the_unit_as_hardened(deploy):
    unit = deploy / "systemd/lodserve.service"
    command = ["systemd-analyze", "security", "--offline=yes", "--threshold=15", unit]
    run(*command)
    unit.write_text(unit.read_text().replace("CapabilityBoundingSet=\n", ""))
    with pytest.raises(ValueError, match="exposure level"):
        run(*command)


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("kubernetes/base/daemonset.yaml", "terminationGracePeriodSeconds: "),
        ("systemd/lodserve.service", "TimeoutStopSec="),
    ],
)
def test_a_stop_outlasts_the_servers_grace(file, key):
    assert float((DEPLOY / file).read_text().split(key)[1].split()[0]) > Settings().grace
