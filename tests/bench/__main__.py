import json
import math
import platform
import re
import sys

import click

from bench import (
    batching,
    detect,
    kernel_table,
    overhead,
    peers,
    read,
    scaling,
    shared_memory,
    streams,
    workers,
)
from bench.row import COPY, OURS
from bench.tables import figure, print_table, ratio
from lodserve_kernels import isa


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--isa", "isa_name", type=click.Choice(isa.supported()), help="Our instruction set.")
@click.option("--rounds", type=click.IntRange(1), default=15, help="Turns for each side of a row.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(patterns, isa_name, rounds, json_file):
    """Times lodserve beside its peers, on the rows that match one of PATTERNS, or on all.

    A pattern is a regular expression, such as softmax, ^crop or "shared memory".
    """

    def wanted(name):
        return not patterns or any(re.search(pattern, name) for pattern in patterns)

    if isa_name:
        isa.select(isa_name)
    rows = (row for row in kernel_table.all_rows() if wanted(row.name))
    kernels = list(kernel_table.measure(rows, rounds))
    used = {column for result in kernels for column in result.get("microseconds", ())}
    report = {
        "machine": platform.machine(),
        "isa": isa.current(),
        "rounds": rounds,
        "peers": peers.versions(column for column in peers.MODULES if column in used),
        "kernels": kernels,
    }
    if kernels:
        print_kernels(report)
    if photos := [load for load in detect.LOADS if wanted(load[0])]:
        if detect.can_run():
            report["detect"] = list(detect.measure(photos, rounds))
            print_detect(report["detect"], rounds)
        else:
            print("Skipped detect: it needs LODSERVE_TEST_DATA, ONNX Runtime and Pillow")
    if wanted(batching.NAME):
        report["batching"] = batching.measure(math.ceil(rounds / 3))
        print("\n" + batching.summary(report["batching"]))
    if wanted(shared_memory.NAME):
        report["shared_memory"] = shared_memory.measure(rounds)
        print("\n" + shared_memory.summary(report["shared_memory"]))
    if streamed := streams.measure(wanted, math.ceil(rounds / 3)):
        report["streams"] = streamed
        print("\n" + streams.summary(streamed))
    for title, headings, lines in scaling.measure(wanted, math.ceil(rounds / 5)):
        report.setdefault("scaling", {})[title] = [headings, *lines]
        print("\n" + title)
        print_table(headings, lines)
    for module in (overhead, read, workers):
        for title, headings, lines in module.measure(wanted, rounds):
            report.setdefault("calls", {})[title] = [headings, *lines]
            print("\n" + title)
            print_table(headings, lines)
    others = {"batching", "calls", "shared_memory", "scaling"} & set(report)
    if not (kernels or photos or streamed or others):
        raise click.UsageError(f"no row matches {' or '.join(patterns)}")
    if json_file:
        json.dump(report, json_file, indent=2)
    sys.exit("\n".join(f"{r['name']}: {r['error']}" for r in kernels if "error" in r) or None)


def print_kernels(report):
    columns = [OURS, *report["peers"], COPY]
    lines = [
        [
            result["name"],
            result["data"],
            *(figure(result["microseconds"].get(column)) for column in columns),
            ratio(result["speedup"]),
            ratio(result["times_copy"]),
        ]
        for result in report["kernels"]
        if "error" not in result
    ]
    print(f"Kernels on {report['machine']}, {report['isa']}: ", end="")
    print(f"microseconds a call, one thread, best of {report['rounds']}")
    print_table(["work", "data", *columns, "fastest peer / ours", "ours / copy"], lines)
    print("Peers:", ", ".join(f"{name} {version}" for name, version in report["peers"].items()))


def print_detect(results, rounds):
    sides = [OURS, detect.SCRIPT, detect.FLOOR]
    lines = []
    for result in results:
        ours, script, floor = times = [result["microseconds"].get(side) for side in sides]
        ratios = ratio(script and script / ours), ratio(ours / floor)
        lines.append([result["name"], result["threads"], *map(figure, times), *ratios])
    print(f"\nA JPEG in, detections out: microseconds a call, ours over loopback, best of {rounds}")
    print_table(["work", "threads", *sides, "script / ours", f"ours / ({detect.FLOOR})"], lines)


main(prog_name="make bench ARGS=")
