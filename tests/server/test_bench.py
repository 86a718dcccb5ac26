import itertools
import json
import os
import shlex
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from lodserve import InternalError, OverloadedError, Tensor
from lodserve_server.cli import main
from lodserve_server.cli.checkup import cases, timing
from lodserve_server.cli.checkup.load import load
from lodserve_server.cli.checkup.workloads import WORKLOADS
from lodserve_server.machine.core_plan import plan_cores


def bench(line, exit_code=0, env=None):
    words = ["bench", "--duration", "0.01", *shlex.split(line)]
    result = CliRunner(env=env, catch_exceptions=False).invoke(main, words)
    assert result.exit_code == exit_code, result.output
    assert exit_code or result.stderr == ""
    return result.output


def test_every_workload_is_timed_on_every_class():
    text = bench("--json")
    report = json.loads(text)
    classes = {cpu["core_class"] for cpu in report["box"]["cpus"] if cpu["allowed"]}
    assert {(r["target"], r["workload"], r["core_class"]) for r in report["results"]} == {
        (target, name, k) for target in WORKLOADS for name in WORKLOADS[target] for k in classes
    }
    assert all(r["pinned"] and r["calls"] >= 5 for r in report["results"])
    assert (report["lodserve_bench_format"], list(report["celsius"])) == (1, ["before", "after"])
    assert f'"{socket.gethostname()}"' not in text


def test_kernels_run_on_the_chosen_core(monkeypatch):
    core, masks = plan_cores("all").cores[0], []
    monkeypatch.setattr(timing, "run", lambda *_: masks.append(os.sched_getaffinity(0)))
    timing.time_kernel(cases.Case("softmax", {}), core, 0.001)
    assert masks[-1] == {core.cpu}


def test_given_inputs_are_timed_here_whatever_the_environment_says(server):
    text = bench("softmax X=1,2,3", env={"LODSERVE_ADDRESS": server.address})
    assert "one worker" in text
    assert "softmax, given inputs" in text


def test_a_server_is_loaded(server):
    before = server.metric("lodserve_requests_total", target="softmax")
    text = bench(f"--address {server.address} --concurrency 3 --json")
    (result,) = json.loads(text)["results"]
    served = server.metric("lodserve_requests_total", target="softmax") - before
    assert (result["calls"] + 1, result["errors"], result["concurrency"]) == (served, {}, 3)
    assert "127.0.0.1" not in text
    assert "p99" in bench(f"sequence_softmax X=1,2 --lod 0,2 --address {server.address}")
    assert "needs" in bench(
        f"crop X=1,2 --attr offsets=0,0 --attr shape=1 --address {server.address}", 1
    )


def test_wrong_replies_and_errors_are_counted_and_not_timed():
    case = cases.softmax(4)
    wrong = {"Out": Tensor(case.answer["Out"].data * 2)}
    replies = itertools.cycle([case.answer, wrong, None])
    given = []

    def run(*_):
        given.append(reply := next(replies))
        if reply is None:
            raise OverloadedError("busy")
        return reply

    result = load(SimpleNamespace(run=run), case, 1, 0.3, lambda _: None)
    assert result["calls"] == sum(reply is case.answer for reply in given) - 1
    assert result["errors"]["WRONG_REPLY"] == sum(reply is wrong for reply in given)
    assert result["errors"].get("RESOURCE_EXHAUSTED", 0) == sum(reply is None for reply in given)
    with pytest.raises(InternalError, match="wrong answer"):
        load(SimpleNamespace(run=lambda *_: wrong), case, 1, 0.01, lambda _: None)


@pytest.mark.parametrize("line", ["--duration nan", "--concurrency 2", "--attr axis=0"])
def test_misuse_is_refused(line):
    assert line.split()[0] in bench(line, 2)


def test_a_client_only_install_can_load_a_server(server):
    script = f"""
import sys
sys.modules["lodserve_kernels._native"] = None
from lodserve_server.cli import main
main(["--help"], standalone_mode=False)
main("bench --json --duration 0.01 --address {server.address}".split())
"""
    assert '"box": null' in subprocess.check_output([sys.executable, "-c", script], text=True)
