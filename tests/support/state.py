"""Pipelines that keep state, and calls to them."""

import numpy as np

from support.pipelines import write_pipeline

TRACK = """
    inputs.Boxes = { type = "float32", shape = [-1, 6] }
    steps.ids = { track = "Boxes" }
    outputs = { TrackIds = "ids", Frame = "ids.Frame" }
"""
# A frame is [number, what to do]. `log` gives the numbers that its state has seen.
LOG = """
    inputs.X = { type = "int64", shape = [2] }
    steps.before = { python = "steps.py:before", inputs.x = "X" }
    steps.log = { python = "steps.py:log", inputs.x = "before", state = true }
    steps.after = { python = "steps.py:after", inputs = { x = "X", seen = "log" } }
    outputs.Out = "after"
"""
PASS, HOLD, FAIL_BEFORE, FAIL_WITHIN, GROW, HOLD_AFTER, DAWDLE = range(0, 70, 10)
STEPS = f"""
import pathlib, time
import numpy as np

root, arrivals = pathlib.Path(__file__).parents[1], []

def hold(number):
    (root / f"{{number}}.started").touch()
    while not (root / f"{{number}}.go").exists():
        time.sleep(0.002)

def before(x):
    number, action = x.data
    if action == {HOLD}:
        hold(number)
    if action == {DAWDLE}:
        time.sleep(0.003)
    if action == {FAIL_BEFORE}:
        raise ValueError
    if number >= 1000:
        (root / f"{{number}}.passed").touch()
    return x

def log(x, state):
    number, action = x.data
    if action == {FAIL_WITHIN}:
        raise ValueError
    if action == {GROW}:
        state["large"] = [np.zeros(1 << 20, np.uint8)[:1]]
    state.setdefault("seen", []).append(int(number))
    return np.array(state["seen"])

def unordered(x):
    arrivals.append(int(x.data[0]))
    return np.array(arrivals)

def after(x, seen):
    number, action = x.data
    if action == {HOLD_AFTER}:
        hold(number)
    return seen
"""


def write_pipelines(root):
    write_pipeline(root / "track", TRACK)
    write_pipeline(root / "log", LOG, steps_py=STEPS)
    return root


def frame(number, action=PASS):
    return {"X": np.array([number, action])}


def seen(result):
    return result["Out"].data.tolist()


def log(client, number, session, action=PASS):
    return seen(client.run("log", frame(number, action), session=session))
