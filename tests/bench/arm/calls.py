"""Counts the instructions of whole calls, in a real server emulated as a Cortex-A76."""

import os
import re
import tempfile
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import median_low

import numpy as np

from bench import data
from bench.arm.stages import LOOP, STAGES, WORKER, Counts
from bench.tables import print_table
from lodserve import Client
from support.detect import PHOTOS
from support.runtimes import FASTESTDET, install_detect_as
from support.server import Server, wait_until

NEEDS = (
    "counting `detect` needs LODSERVE_TEST_DATA to name a folder with FastestDet.onnx, "
    f"formats/fastestdet/FastestDet.param and .bin, and the photos {', '.join(PHOTOS)}"
)
# The first is the baseline. ONNX Runtime has no float16 on a CPU.
SIDES = [
    ("onnxruntime", "float32"),
    ("openvino", "float32"),
    ("openvino", "float16"),
    ("ncnn", "float32"),
    ("ncnn", "float16"),
]
PHOTO, TARGET = "coffee.jpg", 0.6
# The interpreter specialises a function's bytecode once it has run eight times.
WARM_CALLS, CALLS = 9, 5
LABELS = ["person", "cat", "cup", "diningtable", "bowl", "bowl"]
# How far a score, and a box's edge in pixels, may be from the baseline's. Even for float32, the
# ncnn file stores its weights as float16.
TOLERANCES = {"float32": (5e-3, 1), "float16": (0.02, 3)}
LOAD_ENDED = re.compile(r"pipeline (?:loaded|failed)")


def measure(build, checkout, workloads, runtimes):
    """Gives a result for each kind of call. With no `runtimes`, `detect` runs on all of them."""
    sides = [side for side in SIDES if side == SIDES[0] or not runtimes or side[0] in runtimes]
    with tempfile.TemporaryDirectory(dir=build) as name:
        pipelines, file = Path(name, "pipelines"), Path(name, "counts")
        targets = {side: install(pipelines, checkout, workloads, *side) for side in sides}
        counts = Counts(file)
        with (
            emulated_server(build, pipelines, file) as server,
            Client(server.address, timeout=600) as client,
        ):
            # The server does not wait for a slow load.
            wait_until(lambda: len(LOAD_ENDED.findall(server.output())) == len(sides), 900)
            count = partial(count_call, counts, server)
            return [*softmax_calls(client, count), *detect_calls(client, count, targets, workloads)]


def count_call(counts, server, name, call):
    """Each count is the median of a few warm calls, which leaves out gRPC's own timers."""
    for _ in range(WARM_CALLS):
        call()
    calls = [counts.during(call, server) for _ in range(CALLS)]
    parts = {stage: Counter() for stage in STAGES}
    for stage, owner in set().union(*calls):
        parts[stage][owner] = median_low(counted[stage, owner] for counted in calls)
    stages = {stage: owners.total() for stage, owners in parts.items()}
    return {"name": name, "instructions": sum(stages.values()), "stages": stages, "parts": parts}


def softmax_calls(client, count):
    x = data.normal(1, 1024)
    wanted = np.exp(x) / np.exp(x).sum()

    def check(outputs):
        np.testing.assert_allclose(outputs["Out"].data, wanted, rtol=1e-4)

    yield count("softmax of 4 KB", lambda: check(client.run("softmax", {"X": x})))

    frames = SimpleQueue()
    with closing(client.stream("softmax", iter(frames.get, None))) as results:

        def send_frame():
            frames.put({"X": x})
            check(next(results))

        yield count("softmax of 4 KB, a stream's frame", send_frame)
        frames.put(None)


def detect_calls(client, count, targets, workloads):
    def detect(target, *photos):
        return client.run(target, {"Image": [(workloads / photo).read_bytes() for photo in photos]})

    answers = {side: detect(target, *PHOTOS) for side, target in targets.items()}
    for (runtime, precision), found in answers.items():
        name = f"detect, {runtime}, {precision}"
        if problem := disagreement(found, answers[SIDES[0]], precision):
            yield {"name": name, "error": problem}
        else:
            yield count(name, partial(detect, targets[runtime, precision], PHOTO))


def install(pipelines, checkout, workloads, runtime, precision):
    folder = pipelines / f"{runtime}_{precision}"
    install_detect_as(folder, workloads, FASTESTDET[runtime], checkout / "deploy/pipelines/detect")
    file, header = folder / "pipeline.toml", "[steps.model]\n"
    file.write_text(file.read_text().replace(header, f'{header}precision = "{precision}"\n'))
    return folder.name


def emulated_server(build, pipelines, counts):
    return Server(
        *("--pipelines", pipelines, "--reload-interval", 0),
        *("--cores", max(os.sched_getaffinity(0))),
        command=[build / "python", "-m", "bench.arm.slow_timers"],
        env={
            "QEMU_CPU": "cortex-a76",
            "QEMU_PLUGIN": str(build / "count.so"),
            "LODSERVE_COUNTS": str(counts),
        },
    )


def disagreement(found, baseline, precision):
    if (labels := found["Labels"].data.tolist()) != LABELS:
        return f"it finds {labels}, not {LABELS}"
    score, pixels = TOLERANCES[precision]
    rows, wanted = found["Out"].data, baseline["Out"].data
    if not np.allclose(rows, wanted, rtol=0, atol=[0, score, *[pixels] * 4]):
        return f"it finds\n{rows}\nand the baseline finds\n{wanted}"


def report(results):
    """Prints the results, and returns the targets that they miss."""
    if any("error" in result for result in results):
        return []
    print(
        f"\nEstimates for a Cortex-A76: thousands of instructions in a server; detect has {PHOTO}"
    )
    lines = []
    for result in results:
        whole, stages = result["instructions"], result["stages"]
        ours = whole - stages["decoder"] - stages["runtime"]
        lines.append([result["name"], *map(thousands, [whole, ours, *stages.values()])])
    print_table(["work", "whole call", "outside decoder and runtime", *STAGES], lines)

    print("\nThe two Python stages, by library")
    owners = ["bytecode", "uvloop", "protobuf", "NumPy", "our bindings"]
    lines = [
        [result["name"], stage, *(thousands(result["parts"][stage][owner]) for owner in owners)]
        for result in results
        for stage in (LOOP, WORKER)
    ]
    print_table(["work", "stage", *owners], lines)

    detects = [result["instructions"] for result in results if result["name"].startswith("detect")]
    if len(detects) < len(SIDES):
        return []
    share = min(detects) / detects[0]
    verdict = (
        f"The best needs {share:.0%} of ONNX Runtime's instructions; the target is {TARGET:.0%}."
    )
    print(verdict)
    return [verdict] if share > TARGET else []


def thousands(count):
    return f"{count / 1000:,.0f}"
