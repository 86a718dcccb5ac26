"""Keeps `make soak` working."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from endurance.soak.ledger import HANDLED, REQUESTS, Ledger
from lodserve import Client
from support.server import Server


def test_a_short_soak_passes():
    run = subprocess.run(
        [sys.executable, "-m", "endurance.soak", "--calls", "2000", "--no-flatness"],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith("passed\n")


def test_the_ledger_notices_a_call_too_many_or_too_few():
    ledger = Ledger()
    ledger.enter(HANDLED, "Run", "NotFound")
    with Server("--http-port", 0) as server, Client(server.address) as client:
        client.run("softmax", {"X": np.ones(2)})
        wrong = [*ledger.discrepancies(server.scrape())]
    assert f"{(REQUESTS, 'softmax', 'OK')} is 1, but should be 0 to 0" in wrong
    assert f"{(HANDLED, 'Run', 'NotFound')} is 0, but should be 1 to 1" in wrong
