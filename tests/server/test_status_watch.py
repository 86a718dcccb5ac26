import json
import signal
import subprocess

import pytest
from click.testing import CliRunner

from lodserve_proto.v1.inference_pb2 import StatusResponse
from lodserve_server.cli import main
from lodserve_server.cli.activity import activity, percentile_cells
from lodserve_server.transports.documents import percentiles
from support.server import LODSERVE, Server


def state(uptime, busy, counts, refused=0):
    requests = {"OK": sum(counts), "INVALID_ARGUMENT": refused}
    return StatusResponse(
        uptime_seconds=uptime,
        workers=[{"name": "w", "busy_seconds": busy}],
        targets=[{"target": "t", "requests": requests, "duration_counts": counts}],
        duration_bounds_seconds=[1, 2],
    )


def test_percentiles_are_interpolated_within_buckets():
    found = percentiles([0, 96, 4], [1, 2])
    assert found == pytest.approx({"p50": 1 + 50 / 96, "p95": 1 + 95 / 96, "p99": 2})
    assert percentile_cells(found, [1, 2]) == ["1.5 s", "2.0 s", "≥2.0 s"]
    assert percentile_cells(percentiles([0, 0, 0], [1, 2]), [1, 2]) == ["-"] * 3


def test_only_the_last_interval_counts():
    seen = activity(state(10, 9, [1000, 0, 0], 3), state(12, 9.5, [1000, 100, 0], 7))
    (target,) = seen["targets"]
    assert (target["ok_per_second"], target["failed_per_second"]) == (50, {"INVALID_ARGUMENT": 2})
    assert (target["latency_seconds"]["p50"], seen["workers"][0]["busy_share"]) == (1.5, 0.25)


@pytest.mark.parametrize("before", [None, state(10, 0, [1, 0, 0]), state(1, 0, [99, 0, 0])])
def test_a_new_run_counts_from_its_start(before):
    seen = activity(before, state(2, 1, [8, 0, 0]))
    assert (seen["since_start"], seen["targets"][0]["ok_per_second"]) == (True, 4)


@pytest.mark.parametrize(("flags", "views"), [([], 1), (["--count=2", "--interval=0.01"], 2)])
def test_a_pipe_gets_plain_text_with_percentiles(server, client, flags, views):
    client.run("softmax", {"X": [1.0]})
    text = CliRunner().invoke(main, ["status", "--address", server.address, *flags]).output
    assert text.count("p99") == text.count("lodserve-w0") == views
    assert "\x1b" not in text


def test_watching_outlives_a_restart_and_ends_on_ctrl_c():
    with Server() as first:
        flags = ["--watch", "--json", "--interval=0.05", "--address", first.address]
        with subprocess.Popen(
            [*LODSERVE, "status", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as watcher:
            try:
                views = map(json.loads, watcher.stdout)
                next(view for view in views if view["reachable"])
                first.stop()
                next(view for view in views if not view["reachable"])
                with Server("--port", first.address.rpartition(":")[2]):
                    assert next(view for view in views if view["reachable"])["since_start"]
                    watcher.send_signal(signal.SIGINT)
                    assert (watcher.communicate()[1], watcher.returncode) == (b"", 0)
            finally:
                watcher.kill()
