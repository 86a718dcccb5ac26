"""The rows that people feel: our `Client` with lodserve, beside `tritonclient` with Triton.

Each client has a process of its own, so that neither gains from the other's use of the heap.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from bench.row import OURS
from bench.serving import install, loads, python_client
from bench.serving.servers import OUR_HTTP, family


class ClientLoad(loads.Load):
    def suits(self, side):
        return super().suits(side) and side != OUR_HTTP and family(side) in (OURS, "Triton")


LOADS = [
    ClientLoad("Python client, 4 KB", "softmax", loads.scores(loads.SMALL)),
    ClientLoad("Python client, 2.7 MB", "softmax", loads.scores(loads.LARGE)),
    ClientLoad("Python client, detect, 600x400", "throughput", loads.photo()),
    ClientLoad("Python client, detect, 1920x1280", "throughput", loads.photo((1920, 1280))),
    ClientLoad("Python client, detect, raw 1080p frame", "frame", loads.frame),
    ClientLoad("Python client, tuned classify, 600x400", "classify", loads.photo()),
]


def measure(load, servers, rounds, seconds):
    inputs, sides, answers = load.inputs(), {}, {}
    with ExitStack() as stack:
        for side in filter(load.suits, servers):
            client = running_client(family(side), servers[side].address, load.model, inputs)
            sides[side], answers[side] = stack.enter_context(client)
        loads.check(load, inputs, answers)
        return loads.take_turns(load, servers, sides, rounds, seconds)


@contextmanager
def running_client(kind, address, target, inputs):
    """Gives a function that times a number of calls, and the first call's numeric outputs."""
    python = sys.executable if kind == OURS else install.environment("triton") / "bin/python"
    [(name, value)] = inputs.items()
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(value, bytes):
            (file := Path(folder, f"{name}.jpg")).write_bytes(value)
        else:
            np.save(file := Path(folder, f"{name}.npy"), value)
        with subprocess.Popen(
            [python, "-P", python_client.__file__, kind, address, target, file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        ) as process:

            def side(calls):
                print(calls, file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise RuntimeError(f"the client of {kind} has failed")
                return float(line)

            side(0)  # The client answers only after it has saved its first outputs.
            with np.load(file.with_name("answer.npz")) as answer:
                yield side, dict(answer)
