"""A real Prometheus, with our configuration, scrapes real servers: `make check-monitoring`."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

import lodserve
from support.board import command_on, make_hot_board
from support.server import PATIENCE_SECONDS, Server, wait_until

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/lodserve.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
ALERTS = re.findall(r"- alert: (\w+)", (CONFIG / "alerts.yml").read_text())
VARIABLES = {"$instance": ".*", "$target": ".*", "$__rate_interval": "5m"}

# Real calls cannot end as INTERNAL, so crop gets a bug.
BUG = """
from lodserve_server.transports.grpc.v1.run_exchange import RunExchange
decode = RunExchange.decode
RunExchange.decode = lambda self: 1 / 0 if self.target_name() == "crop" else decode(self)
"""


class Prometheus:
    def __init__(self, url):
        self._url = url

    def get(self, path, **parameters):
        url = f"{self._url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=PATIENCE_SECONDS) as response:
            return json.load(response)["data"]

    def values(self, query):
        """The numbers that a query gives, with the dashboard's variables set to "All"."""
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        found = [series["value"][1] for series in self.get("query", query=query)["result"]]
        return [float(value) for value in found if value != "NaN"]


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def load(server):
    with lodserve.Client(server.address) as client:
        for _ in range(10):
            client.run("softmax", {"X": [1.0] * 1000})
        with pytest.raises(lodserve.LodserveError):
            client.run("crop", {})
        with pytest.raises(lodserve.TooLargeError):
            client.run("softmax", {"X": [1.0] * 5000})


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    make_hot_board(root := tmp_path_factory.mktemp("board"))
    return root


@pytest.fixture(scope="module")
def servers(board, tmp_path_factory):
    """One on this machine as it is, and one on a board that reports everything."""
    *python, script = command_on(board)
    pipelines = tmp_path_factory.mktemp("pipelines")
    (pipelines / "broken").mkdir()
    (pipelines / "broken/pipeline.toml").write_text("format = ")
    flags = ["--max-output-size", "8KiB", "--pipelines", pipelines]
    with Server(*flags) as plain, Server(*flags, command=[*python, BUG + script]) as hot:
        load(plain)
        load(hot)
        yield plain, hot


@pytest.fixture(scope="module")
def prometheus(servers, board, tmp_path_factory):
    folder = shutil.copytree(CONFIG, tmp_path_factory.mktemp("prometheus") / "config")
    config, log = folder / "prometheus.yml", folder / "log"
    targets = json.dumps([urllib.parse.urlsplit(server.metrics_url).netloc for server in servers])
    text = config.read_text()
    assert '["lodserve:8002"]' in text
    config.write_text(text.replace('["lodserve:8002"]', targets).replace("15s", "500ms"))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
    with ExitStack() as stack:
        command = ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"]
        process = subprocess.Popen(command, stderr=stack.enter_context(log.open("w")))
        stack.enter_context(process)
        stack.callback(process.kill)
        wait_until(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        running = Prometheus("http://" + re.search(r'on" .*address=(\S+)', log.read_text())[1])
        wait_until(lambda: running.values("up") == [1, 1])

        # Rates need counters that move between scrapes.
        (board / "sys/fs/cgroup/cpu.stat").write_text("nr_periods 80\nnr_throttled 30\n")
        for server in servers:
            load(server)
        successes = 'lodserve_requests_total{target="softmax", code="OK"}'
        wait_until(lambda: running.values(successes) == [20, 20])
        yield running


def test_the_configuration_and_the_rules_are_valid():
    promtool("check", "config", "--lint-fatal", CONFIG / "prometheus.yml")


def test_every_alert_passes_a_unit_test_and_is_documented():
    promtool("test", "rules", CONFIG / "alerts_test.yml")
    assert re.findall(r"- alertname: (\w+)", (CONFIG / "alerts_test.yml").read_text()) == ALERTS
    assert re.findall(r"`(Lodserve\w+)`", (ROOT / "docs/metrics.md").read_text()) == ALERTS


def test_the_metrics_pass_the_linter(servers):
    for server in servers:
        promtool("check", "metrics", text=server.scrape())


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_of_the_dashboard_gives_data(prometheus, query):
    assert prometheus.values(query)


def test_the_variables_of_the_dashboard_have_values(prometheus):
    _, *variables = DASHBOARD["templating"]["list"]
    for variable in variables:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus.values(f'count by ({label}) ({series[:-1]}, {label}!=""}})')


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_without_its_thresholds_gives_data(prometheus, alert):
    (group,) = prometheus.get("rules")["groups"]
    (rule,) = [rule for rule in group["rules"] if rule["name"] == alert]
    query, thresholds = re.subn(r" (<|>|==) [\d.]+", "", rule["query"])
    assert thresholds
    assert prometheus.values(query)


def test_the_troubles_of_the_hot_board_raise_alerts(prometheus, servers):
    instance = urllib.parse.urlsplit(servers[1].metrics_url).netloc
    for name in ("Hot", "CpuThrottled", "MemoryNearLimit", "InternalErrors", "SheddingCalls"):
        query = f'ALERTS{{alertname="Lodserve{name}", instance="{instance}"}}'
        assert wait_until(lambda query=query: prometheus.values(query)) == [1]
