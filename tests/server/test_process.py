"""The server as a process: its output, its children, its crashes and its signals."""

import fcntl
import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from lodserve import Client, UnavailableError
from lodserve_server.output import BACKLOG_BYTES
from support.pipelines import write_pipeline
from support.server import DEFAULTS, LODSERVE, PATIENCE_SECONDS, Server, wait_until

PIPELINE = """
[inputs]
X = { type = "uint8", shape = [-1], example = [0] }

[steps.act]
python = "steps.py:act"
inputs = { x = "X" }

[outputs]
Out = "act.Out"
"""
# The step runs the Python expression that it is sent. The dry run sends a zero.
STEPS = """
import concurrent.futures, ctypes, logging, multiprocessing, os, pathlib, signal, subprocess, sys
import threading, time
import numpy as np

def act(x):
    source = bytes(np.asarray(x)).strip(b"\\0")
    return np.array([int(eval(source) or 0) if source else 0])

def pool(method):
    with multiprocessing.get_context(method).Pool(2) as workers:
        return sum(workers.map(abs, [-1, -2]))

def negated(number):
    return -number

def executor():
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as workers:
        return sum(workers.map(negated, [-1, -2]))

def terminated_fork():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
    child.start()
    child.terminate()
    child.join()
    return child.exitcode

def terminated_subprocess(**options):
    child = subprocess.Popen(["sleep", "30"], stdout=sys.stdout, stderr=sys.stderr, **options)
    child.terminate()
    return child.wait()

def talking_fork():
    threading.current_thread()  # Logging makes this call too, which registers a dummy thread.
    def talk():
        print("the child prints")
        logging.warning("the child logs")
    child = multiprocessing.get_context("fork").Process(target=talk)
    child.start()
    child.join()
    return child.exitcode

def flood(lines):
    for _ in range(lines):
        print("x" * 999, flush=True)
    logging.error("flooded")

def wait_for(path):
    pathlib.Path(path + ".waiting").touch()
    while not os.path.exists(path):
        time.sleep(0.01)
    return 7
"""
ACT_LINE = STEPS.splitlines().index("def act(x):") + 3
FLOOD_LINES = 3 * BACKLOG_BYTES // 1000
DROPPED = "lodserve_log_lines_dropped_total"
NO_CORE_FILE = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *LODSERVE]


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("all") / "act", PIPELINE, steps_py=STEPS).parent


def act(address, source):
    with Client(address, timeout=PATIENCE_SECONDS, retries=0) as client:
        result = client.run("act", {"X": np.frombuffer(source.encode(), np.uint8)})
    return np.asarray(result["Out"]).item()


@contextmanager
def started(*flags, **streams):
    command = [*NO_CORE_FILE, "serve", *map(str, flags)]
    with subprocess.Popen(command, env=os.environ | DEFAULTS, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


class PipedServer(Server):
    """Its output goes to a pipe, which is read only as far as the banner."""

    def __init__(self, process):
        self.process = process
        banner = ""
        while "Try: " not in banner:
            line = process.stdout.readline()
            assert line, banner
            banner += line
        self.address = re.search(r"gRPC +(\S+)", banner)[1]
        self.metrics_url = re.search(r"metrics +(\S+)", banner)[1]


@pytest.fixture
def piped(pipelines):
    with started("--pipelines", pipelines, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        yield PipedServer(run)


@pytest.fixture
def full_pipe():
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    yield writer
    os.close(reader)
    os.close(writer)


def test_every_line_is_either_written_or_counted(piped):
    act(piped.address, f"flood({FLOOD_LINES})")
    dropped = piped.metric(DROPPED)
    assert dropped > FLOOD_LINES / 4
    lines = []
    reader = threading.Thread(target=lambda: lines.extend(piped.process.stdout))
    reader.start()
    wait_until(lambda: any("log lines dropped" in line for line in lines))
    assert piped.stop() == 0
    reader.join()
    *written, notice, last = lines
    assert len(written) + dropped == FLOOD_LINES + 1
    assert notice.endswith(f"WARNING log lines dropped lines={dropped:.0f}\n")
    assert "INFO stopping" in last


def test_a_closed_pipe_loses_only_the_log(piped):
    piped.process.stdout.close()
    act(piped.address, "flood(3)")
    wait_until(lambda: piped.metric(DROPPED) == 4)
    assert piped.stop() == 0


def test_it_starts_serves_and_stops_with_its_output_on_a_full_pipe(pipelines, full_pipe, tmp_path):
    flags = ["--pipelines", pipelines, "--unix", tmp_path / "s", "--log-level", "debug"]
    with started(*flags, stdout=full_pipe, stderr=full_pipe) as process:
        wait_until((tmp_path / "s").exists)
        assert act(f"unix:{tmp_path}/s", "flood(3) or 5") == 5
        assert os.get_blocking(full_pipe)
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0


def test_a_failed_start_ends_though_its_output_is_on_a_full_pipe(full_pipe):
    with started("--cores", "fast", stderr=full_pipe) as process:
        assert process.wait(PATIENCE_SECONDS) == 1


@pytest.fixture(scope="module")
def under_nohup(pipelines):
    with Server("--pipelines", pipelines, command=["nohup", *LODSERVE]) as server:
        yield server
        assert server.stop() == 0


@pytest.mark.parametrize(
    ("source", "want"),
    [
        ("pool('fork')", 3),
        ("pool('spawn')", 3),
        ("pool('forkserver')", 3),
        ("sum(executor() for _ in range(10))", 30),
        ("max(terminated_fork() for _ in range(5))", -signal.SIGTERM),
        ("terminated_subprocess()", -signal.SIGTERM),
        ("terminated_subprocess(preexec_fn=os.getpid)", -signal.SIGTERM),
    ],
)
def test_a_steps_children_do_not_stop_the_server(under_nohup, source, want):
    assert act(under_nohup.address, source) == want
    assert act(under_nohup.address, "1") == 1
    assert "stopping" not in under_nohup.output()


def test_a_forked_child_prints_and_logs(under_nohup):
    assert act(under_nohup.address, "talking_fork()") == 0
    assert re.search("the child prints\n.*WARNING the child logs\n", under_nohup.output())
    assert "os._exit" not in under_nohup.output()


def test_harmless_signals_and_a_hangup_under_nohup_are_ignored(under_nohup):
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
        under_nohup.process.send_signal(number)
    wait_until(lambda: under_nohup.output().count("signal ignored") == 3)
    assert act(under_nohup.address, "1") == 1


@pytest.mark.parametrize(
    ("source", "status"),
    [("ctypes.string_at(0)", -signal.SIGSEGV), ("os.abort()", -signal.SIGABRT), ("os._exit(3)", 3)],
)
def test_a_crash_names_the_steps_file_and_line(piped, source, status):
    with pytest.raises(UnavailableError):
        act(piped.address, source)
    assert piped.process.wait(PATIENCE_SECONDS) == status
    assert re.search(rf'/steps\.py\\?", line {ACT_LINE},? in act', piped.process.stdout.read())


def test_a_crash_ends_the_process_though_its_output_is_on_a_full_pipe(full_pipe):
    with started(stdout=subprocess.PIPE, stderr=full_pipe) as process:
        PipedServer(process)
        process.send_signal(signal.SIGABRT)
        assert process.wait(PATIENCE_SECONDS) == -signal.SIGABRT


def test_a_hangup_lets_a_call_finish(pipelines, tmp_path):
    command = ["env", "--default-signal=HUP", *LODSERVE]
    with (
        ThreadPoolExecutor() as thread,
        Server("--pipelines", pipelines, command=command) as server,
    ):
        call = thread.submit(act, server.address, f"wait_for('{tmp_path}/go')")
        wait_until((tmp_path / "go.waiting").exists)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "stopping" in server.output())
        (tmp_path / "go").touch()
        assert call.result() == 7
        assert server.process.wait(PATIENCE_SECONDS) == 0


@pytest.mark.parametrize("load_ends", [True, False])
def test_a_stop_during_start_up_loads_no_more_and_never_listens(tmp_path, load_ends):
    for name in "ab":
        steps = f"{STEPS}\nwait_for('{tmp_path}/{name}')"
        write_pipeline(tmp_path / "all" / name, PIPELINE, steps_py=steps)
    flags = ["--pipelines", tmp_path / "all", "--grace", 1000]
    with started(*flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_until((tmp_path / "a.waiting").exists)
        process.terminate()
        assert "stopping during start-up" in process.stderr.readline()
        if load_ends:
            (tmp_path / "a").touch()
        banner, log = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, banner) == (0, "")
    assert load_ends or "still at work" in log
    assert "Traceback" not in log
    assert not (tmp_path / "b.waiting").exists()
