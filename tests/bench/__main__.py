import json
import platform
import re
import signal
import sys
from functools import partial

import click

from bench import (
    batching,
    cores,
    detect,
    frames,
    kernel_table,
    overhead,
    read,
    scaling,
    shared_memory,
    streams,
    workers,
)
from bench.gaps import Gaps
from bench.tables import print_table
from lodserve_kernels import isa

GAPS = Gaps()


def tables_of(module):
    """The part of a module that yields a title, headings and lines for each of its tables."""

    def show(tables):
        for title, headings, lines in tables:
            print(f"{title}.")
            print_table(headings, lines)

    return lambda wanted, rounds: list(module.measure(wanted, rounds)), show


# Each part has a function that measures the wanted rows, and one that prints its results.
PARTS = {
    "detect": (detect.measure, detect.show),
    "frames": (frames.measure, frames.show),
    "cores": (partial(cores.measure, gaps=GAPS), cores.show),
    "batching": (batching.measure, batching.show),
    "read": tables_of(read),
    "shared_memory": (shared_memory.measure, shared_memory.show),
    "stream": (streams.measure_small, streams.show),
    "latest": (streams.measure_latest, streams.show),
    # The kernels follow the clients, because they change this process's allocator settings.
    "kernels": (partial(kernel_table.measure, gaps=GAPS), kernel_table.show),
    "scaling": tables_of(scaling),
    "overhead": tables_of(overhead),
    "workers": tables_of(workers),
}


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), help="Only these parts.")
@click.option("--isa", "isa_name", type=click.Choice(isa.supported()), help="Our instruction set.")
@click.option("--rounds", type=click.IntRange(1), default=15, help="Turns for each side of a row.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(patterns, parts, isa_name, rounds, json_file):
    """Times lodserve beside its peers, on the rows that match one of PATTERNS, or on all.

    A pattern is a regular expression, such as softmax, ^crop or "shared memory".
    """

    def wanted(name):
        return not patterns or any(re.search(pattern, name) for pattern in patterns)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers stop too.
    if isa_name:
        isa.select(isa_name)
    report = {"machine": platform.machine(), "isa": isa.current(), "rounds": rounds}
    for part in parts or PARTS:
        measure, show = PARTS[part]
        with GAPS.measuring(part):
            if results := measure(wanted, rounds):
                report[part] = results
                show(results)
    if not (report.keys() & PARTS or GAPS.skipped or GAPS.failed):
        raise click.UsageError(f"no row matches {' or '.join(patterns)}")
    if "kernels" in report:
        report["peers"] = kernel_table.peer_versions(report["kernels"])
    if json_file:
        json.dump(report | vars(GAPS), json_file, indent=2)
    sys.exit(bool(GAPS.failed))


main(prog_name="make bench ARGS=")
