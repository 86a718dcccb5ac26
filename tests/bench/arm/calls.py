"""Counts the instructions of a whole `detect` call, in a real server emulated as a Cortex-A76."""

import os
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from bench.tables import figure, print_table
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
PHOTO, CALLS, TARGET = "coffee.jpg", 5, 0.6
LABELS = ["person", "cat", "cup", "diningtable", "bowl", "bowl"]
# How far a score, and a box's edge in pixels, may be from the baseline's. Even for float32, the
# ncnn file stores its weights as float16.
TOLERANCES = {"float32": (5e-3, 1), "float16": (0.02, 3)}
# The first pattern that matches the file of an instruction names its part of the call.
PARTS = {
    "runtime": r"/(onnxruntime|openvino|ncnn)[^/]*/|^$",  # Generated code has no file.
    "decoder": r"/(PIL|pillow\.libs)/",
    "our kernels": r"/lodserve_kernels/",
    "Python": r"/(lib)?python[\d.]+(\.so[\d.]*)?$",
    "other": "",
}
RECORD = np.dtype([("address", "u8"), ("length", "u8"), ("count", "u8")])  # As in count.cpp.
MOST_BLOCKS = 1 << 24
LOAD_ENDED = re.compile(r"pipeline (?:loaded|failed)")


def measure(build, workloads):
    """Gives a result for each side. Its count is that of the shortest of a few warm calls."""
    with tempfile.TemporaryDirectory(dir=build) as name:
        pipelines, counts = Path(name, "pipelines"), Path(name, "counts")
        targets = [install(pipelines, workloads, *side) for side in SIDES]
        records = np.memmap(counts, RECORD, "w+", shape=MOST_BLOCKS)
        with emulated_server(build, pipelines, counts) as server, Client(server.address) as client:

            def detect(target, *photos):
                images = [(workloads / photo).read_bytes() for photo in photos]
                return client.run(target, {"Image": images}, timeout=600)

            def count(target):
                before = executed(records)
                detect(target, PHOTO)
                return by_part(records, before, server.process.pid)

            # The server does not wait for a slow load.
            wait_until(lambda: len(LOAD_ENDED.findall(server.output())) == len(SIDES), 900)
            answers = [detect(target, *PHOTOS) for target in targets]
            results = []
            for (runtime, precision), target, found in zip(SIDES, targets, answers, strict=True):
                result = {"name": f"detect, {runtime}, {precision}"}
                if problem := disagreement(found, answers[0], precision):
                    result["error"] = problem
                else:
                    parts = min((count(target) for _ in range(CALLS)), key=Counter.total)
                    result |= {"instructions": parts.total(), "parts": dict(parts)}
                results.append(result)
            return results


def install(pipelines, workloads, runtime, precision):
    folder = pipelines / f"{runtime}_{precision}"
    install_detect_as(folder, workloads, FASTESTDET[runtime])
    file, header = folder / "pipeline.toml", "[steps.model]\n"
    file.write_text(file.read_text().replace(header, f'{header}precision = "{precision}"\n'))
    return folder.name


def emulated_server(build, pipelines, counts):
    return Server(
        *("--pipelines", pipelines, "--reload-interval", 0),
        *("--cores", max(os.sched_getaffinity(0))),
        command=[build / "python", "-m", "lodserve_server"],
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


def executed(records):
    """The instructions that each block has run so far."""
    blocks = records[1 : 1 + int(records[0]["count"])]
    return blocks["length"] * blocks["count"]


def by_part(records, before, pid):
    since = executed(records)
    since[: len(before)] -= before
    ran = np.flatnonzero(since)
    addresses, since = records["address"][1 + ran], since[ran]
    parts = Counter()
    maps = Path(f"/proc/{pid}/maps").read_text()
    for start, end, file in re.findall(r"(?m)^(\w+)-(\w+)(?: \S+){4} *(.*)", maps):
        part = next(part for part, pattern in PARTS.items() if re.search(pattern, file))
        parts[part] += int(since[(addresses >= int(start, 16)) & (addresses < int(end, 16))].sum())
    assert parts.total() == since.sum(), "some instructions ran outside the server's memory"
    return parts


def report(results):
    """Prints the results, and returns the targets that they miss."""
    if "error" in results[0]:
        return []
    baseline = results[0]["instructions"]
    results = [result for result in results if "error" not in result]
    print(f"\nEstimates for a Cortex-A76: millions of instructions in a server, for {PHOTO}")
    print_table(
        ["work", "whole call", "of the first", *PARTS],
        [
            [
                result["name"],
                figure(result["instructions"] / 1e6),
                f"{result['instructions'] / baseline:.0%}",
                *(figure(result["parts"].get(part, 0) / 1e6) for part in PARTS),
            ]
            for result in results
        ],
    )
    share = min(result["instructions"] for result in results) / baseline
    verdict = (
        f"The best needs {share:.0%} of ONNX Runtime's instructions; the target is {TARGET:.0%}."
    )
    print(verdict)
    return [verdict] if share > TARGET else []
