"""A 1080p frame's round trip by each way to a server on the same box.

The work is a small crop, so that the figures show what moving the frame costs.
"""

import tempfile
from functools import partial

import numpy as np

from bench.row import Disagreement, best_times
from bench.tables import milliseconds, print_table, ratio
from lodserve import Client
from support.server import Server

NAME = "shared memory, 1080p frame"
TCP, UNIX, SHARED = "TCP", "Unix socket", "shared memory"
SHAPE = (1080, 1920, 3)
WINDOW = {"offsets": [1016, 1856, 0], "shape": [64, 64, 3]}


def measure(wanted, rounds):
    if not wanted(NAME):
        return None
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--shared-memory", "--unix", f"{folder}/socket") as server,
        Client(server.address) as tcp,
        Client(f"unix:{folder}/socket") as unix,
        unix.shared_array(SHAPE, np.uint8) as shared,
    ):
        shared[:] = frame = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
        sides = [
            (TCP, partial(_crop, TCP, tcp, frame)),
            (UNIX, partial(_crop, UNIX, unix, frame)),
            (SHARED, partial(_crop, SHARED, unix, shared)),
        ]
        return {"microseconds": best_times(sides, rounds)}


def show(result):
    times = result["microseconds"]
    print("A 1080p frame in, a small crop out: best milliseconds a call.")
    print_table(
        ["transport", "time", f"speed-up over {TCP}"],
        [
            [side, milliseconds(time / 1e6), ratio(times[TCP] / time)]
            for side, time in times.items()
        ],
    )


def _crop(side, client, frame):
    frame[-1, -1] += 1  # So that a stale answer is a wrong one.
    if not np.array_equal(client.run("crop", {"X": frame}, WINDOW)["Out"].data, frame[-64:, -64:]):
        raise Disagreement(f"{side} gives another window of the frame")
