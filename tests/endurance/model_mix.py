"""Large photos, long texts, reloads and a live camera, all on one server under a memory cap.

A call may be refused as busy or too large. Every answer must equal that of the same pipeline in
process, the camera's stream must last, and the memory must come back.
"""

import io
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import lodserve
from lodserve import Client
from lodserve_server import load_pipeline
from support.cgroups import memory_cap
from support.detect import install_detect
from support.memory import anonymous_resident, peak_resident
from support.server import LODSERVE, Server

MIB = 1 << 20
ROOT = Path(__file__).parents[2]
FRAMES_PER_SECOND = 10
SECONDS_BETWEEN_RELOADS = 8
SECONDS_TO_REST = 12
MOST_GROWTH = 0.1
SENTENCE = "a cat sat on the warm roof while rain fell over seven quiet boats in the harbour"


def install(root, workloads):
    install_detect(root, workloads)
    cached = ROOT / "build/pipelines"
    fetch = [sys.executable, ROOT / "deploy/pipelines/fetch.py", "embed", "--into", cached]
    if not (cached / "embed/model.onnx").exists():
        subprocess.run(fetch, check=True)
    shutil.copytree(cached / "embed", root / "embed")
    shutil.copy(ROOT / "deploy/pipelines/embed/pipeline.toml", root / "embed")


def photos(workloads):
    source = Image.open(workloads / "coffee.jpg")
    for kind, size, options in [
        ("JPEG", (4160, 3120), {}),
        ("JPEG", (4160, 3120), {"progressive": True}),
        ("WebP", (4160, 3120), {"method": 0}),
        ("WebP", (3200, 2400), {"method": 0}),
        ("PNG", (4160, 3120), {"compress_level": 1}),
        ("TIFF", (3200, 2400), {"compression": "tiff_lzw"}),
    ]:
        source.resize(size).save(file := io.BytesIO(), kind, **options)
        name = f"{kind} {size[0]}x{size[1]}" + " progressive" * ("progressive" in options)
        yield name, {"Image": file.getvalue()}


def texts():
    choose = random.Random(0).choices
    for count, least in [(48, 300), (16, 300), (32, 5), (1, 5)]:
        lengths = np.linspace(least, 300, count, dtype=int)
        yield (
            f"{count} texts",
            {"Texts": [" ".join(choose(SENTENCE.split(), k=n)) for n in lengths]},
        )


def is_right(result, expected):
    got = result["Out"].data
    return got.shape == expected.shape and np.allclose(got, expected, rtol=1e-4, atol=1e-4)


class Callers:
    def __init__(self, address, root, seconds):
        self._address, self._root = address, root
        self._end = time.monotonic() + seconds
        self._lock = threading.Lock()
        self.tally = Counter()

    def _count(self, *key):
        with self._lock:
            self.tally[key] += 1

    def _going(self, items):
        return itertools.takewhile(lambda _: time.monotonic() < self._end, items)

    def call(self, target, cases, seed):
        choose = random.Random(seed).choice
        with Client(self._address, timeout=120, retries=0) as client:
            for name, inputs, expected in self._going(map(choose, itertools.repeat(cases))):
                try:
                    result = client.run(target, inputs)
                    self._count(name, "right" if is_right(result, expected) else "WRONG")
                except (lodserve.OverloadedError, lodserve.TooLargeError) as error:
                    self._count(name, error.reason)
                    time.sleep(0.2)

    def camera(self, frame, expected):
        def frames():
            for _ in self._going(itertools.count()):
                yield frame
                time.sleep(1 / FRAMES_PER_SECOND)

        with Client(self._address, timeout=None) as client:
            for result in client.stream("detect", frames(), latest=True):
                if result.dropped or result.error:
                    self._count("camera", "dropped" if result.dropped else "FAILED")
                else:
                    self._count("camera", "right" if is_right(result, expected) else "WRONG")

    def reload(self):
        with Client(self._address) as client:
            for name in self._going(itertools.cycle(["embed", "detect"])):
                before = self._state(client, name)
                with (self._root / name / "pipeline.toml").open("a") as file:
                    file.write("# A change.\n")
                time.sleep(SECONDS_BETWEEN_RELOADS)
                now = self._state(client, name)
                outcome = "refused" if "memory" in now.error else "still loading"
                self._count(
                    f"reload {name}", "done" if now.loaded_at > before.loaded_at else outcome
                )

    def _state(self, client, name):
        return next(each for each in client.status().pipelines if each.name == name)


def at_rest(server):
    time.sleep(SECONDS_TO_REST)
    return anonymous_resident(server.process.pid)


def problems(cap, seconds):
    """Prints what became of each kind of call, and yields what went wrong."""
    if not (folder := os.environ.get("LODSERVE_TEST_DATA")):
        sys.exit("this mix needs the photos and the detector of LODSERVE_TEST_DATA")
    with tempfile.TemporaryDirectory() as name, memory_cap(cap * MIB) as capped:
        root, workloads = Path(name), Path(folder)
        install(root, workloads)
        detect, embed = load_pipeline(root / "detect"), load_pipeline(root / "embed")
        large = [(name, each, detect.run(each)["Out"].data) for name, each in photos(workloads)]
        long = [(name, each, embed.run(each)["Out"].data) for name, each in texts()]
        frame = {"Image": (workloads / "chelsea.jpg").read_bytes()}
        with Server("--pipelines", root, command=[*capped, *LODSERVE]) as server:
            before = at_rest(server)
            callers = Callers(server.address, root, seconds)
            with ThreadPoolExecutor(6) as threads:
                running = [
                    *(threads.submit(callers.call, "detect", large, seed) for seed in (0, 1)),
                    *(threads.submit(callers.call, "embed", long, seed) for seed in (2, 3)),
                    threads.submit(callers.camera, frame, detect.run(frame)["Out"].data),
                    threads.submit(callers.reload),
                ]
            yield from (
                f"a caller got {each.exception()!r}" for each in running if each.exception()
            )
            for (kind, outcome), count in sorted(callers.tally.items()):
                print(f"{kind:28} {outcome:14} {count:6}")
                if outcome.isupper():
                    yield f"{kind}: {count} {outcome.lower()}"
            if server.process.poll() is not None:
                yield f"the server died with {server.process.returncode}"
                return
            for kind in ["camera", *(name for name, *_ in long), large[0][0]]:
                if not callers.tally[kind, "right"]:
                    yield f"{kind}: none was answered"
            after, peak = at_rest(server), peak_resident(server.process.pid)
            print(f"memory: {before / MIB:.0f} MiB at rest, then {after / MIB:.0f} MiB")
            print(f"peak memory, mapped files included: {peak / MIB:.0f} of {cap} MiB")
            if after > before * (1 + MOST_GROWTH):
                yield f"memory at rest grew by over {MOST_GROWTH:.0%}"
