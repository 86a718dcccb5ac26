"""A real server process, on free loopback ports."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

LODSERVE = [sys.executable, "-m", "lodserve_server"]
PATIENCE_SECONDS = 60
# The default limit on work would refuse slow_call.
DEFAULTS = {"LODSERVE_PORT": "0", "LODSERVE_METRICS_PORT": "0", "LODSERVE_MAX_WORK": str(10**15)}
_START_SECONDS = 300  # Enough for an emulated server on a busy machine.
READY = re.compile(r'^Try: |^(\{.*"message": "serving".*\})$', re.M)


def wait_until(condition, seconds=PATIENCE_SECONDS):
    """Polls until `condition` gives something true, and returns that."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.01)
    return result


class Server:
    https = None  # The ssl.SSLContext for scrapes, under --metrics-tls.

    def __init__(self, *flags, env=None, command=LODSERVE):
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", *map(str, flags)],
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **DEFAULTS, **(env or {})},
        )
        try:
            wait_until(
                lambda: READY.search(self.output()) or self.process.poll() is not None,
                _START_SECONDS,
            )
            assert self.process.poll() is None, self.output()
        except BaseException:
            self.close()
            raise
        if event := READY.search(self.output())[1]:
            facts = json.loads(event)
            self.address, self.metrics_url = facts["address"], facts["metrics_url"]
            self.http_url = facts.get("http_url")
        else:
            self.address = re.search(r"^  gRPC +(\S+)", self.output(), re.M)[1]
            self.metrics_url = re.search(r"^  metrics +(\S+)", self.output(), re.M)[1]
            http = re.search(r"^  HTTP +(\S+)", self.output(), re.M)
            self.http_url = http and http[1]

    def output(self):
        """All that it has printed and logged."""
        with open(self._output.name) as file:  # noqa: PTH123
            return file.read()

    def scrape(self):
        with urllib.request.urlopen(
            self.metrics_url, timeout=PATIENCE_SECONDS, context=self.https
        ) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.scrape())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def stop(self):
        """Sends SIGTERM and returns the exit code."""
        self.process.terminate()
        return self.process.wait(PATIENCE_SECONDS)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._output.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
