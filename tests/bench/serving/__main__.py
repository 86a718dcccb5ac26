import json
import math
import platform
import re
import shutil
import signal
import sys
from contextlib import ExitStack

import click

from bench import data
from bench.row import OURS
from bench.serving import conditions, http_loads, install, loads
from bench.serving.servers import CORES, SERVERS, family, running
from bench.tables import figure, print_table, ratio

PEERS = ("echo", "Triton", "MLServer")


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--servers", default="", help="A pattern that picks servers, such as lodserve|echo.")
@click.option("--rounds", type=click.IntRange(1), default=5, help="Turns for each side of a row.")
@click.option("--seconds", type=click.FloatRange(0.01, 10), default=0.5, help="A turn's length.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(patterns, servers, rounds, seconds, json_file):
    """Times lodserve beside Triton, MLServer and a bare grpcio echo, on the rows that match.

    A pattern is a regular expression, such as "^4 KB", MB, stream, detect, HTTP, idle or pinning.
    """
    if not shutil.which("h2load"):
        raise click.ClickException("h2load is missing: install nghttp2-client")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers stop too.
    names = [*(load.name for load in loads.LOADS + http_loads.LOADS), "idle", "pinning"]
    names = {name for name in names if re.search("|".join(patterns), name)}
    set_ups = {side: SERVERS[side] for side in SERVERS if re.search(servers, side, re.I)}
    if not (names and set_ups):
        raise click.UsageError("no server matches" if names else "no row matches")
    if not data.FOLDER and (photos := set(filter(re.compile("detect|pinning").search, names))):
        print("Skipped detect and pinning: they need LODSERVE_TEST_DATA")
        names -= photos

    report = {"machine": platform.machine(), "cores": CORES, "rounds": rounds, "skipped": {}}
    chosen = [load for load in loads.LOADS if load.name in names]
    by_http = [load for load in http_loads.LOADS if load.name in names]
    needed = [side for side in set_ups if any(load.suits(side) for load in chosen + by_http)]
    resting = [side for side in set_ups if "idle" in names and not side.startswith("Triton,")]
    with ExitStack() as stack:
        detect = any(load.model != "softmax" for load in chosen + by_http)
        started = {}
        for side in dict.fromkeys(needed + resting):
            try:
                started[side] = stack.enter_context(running(set_ups[side], detect=detect))
            except install.Unavailable as reason:
                report["skipped"][side] = str(reason)
                print(f"Skipped {side}: {reason}")
        results = [loads.measure(load, started, rounds, seconds) for load in chosen]
        http_results = [http_loads.measure(load, started, rounds, seconds) for load in by_http]
    if results:
        report["loads"] = [result | {"speedup": speedups(result)} for result in results]
        print_loads(report, report["loads"], "ours / ")
    if http_results:
        report["http"] = http_results
        print_loads(report, http_results, "")
    if resting := {side: set_ups[side] for side in resting if side in started}:
        report["idle"] = conditions.idle(resting, math.ceil(rounds / 2))
        print_records("At rest, with all of a server's processes", report["idle"])
    if "pinning" in names:
        report["pinning"] = conditions.pinning(math.ceil(rounds / 2))
        print_records("detect, one call at a time, beside busy processes", report["pinning"])

    report["versions"] = {OURS: install.versions(sys.prefix)} | {
        peer: install.versions(install.environment(peer.lower()))
        for peer in ("Triton", "MLServer")
        if peer in map(family, started)
    }
    print("\n".join(f"{side}: {versions}" for side, versions in report["versions"].items()))
    if json_file:
        json.dump(report, json_file, indent=2)
    sys.exit(OURS in map(family, report["skipped"]))


def speedups(result):
    """Over the fastest form of each peer, with the same request bytes."""
    rates = result["calls_per_second"]
    return {
        peer: rates[OURS] / max(theirs)
        for peer in PEERS
        if OURS in rates and (theirs := [rates[side] for side in rates if family(side) == peer])
    }


def print_loads(report, results, ratio_prefix):
    sides = list(dict.fromkeys(side for result in results for side in result["calls_per_second"]))
    peers = list(dict.fromkeys(peer for result in results for peer in result["speedup"]))

    def line(result, key):
        return [result["name"], *(figure(result[key].get(side)) for side in sides)]

    print(f"Calls a second on {report['machine']}, {CORES} cores, median of {report['rounds']}")
    print_table(
        ["load", *sides, *(ratio_prefix + peer for peer in peers)],
        [
            [*line(result, "calls_per_second"), *(ratio(result["speedup"].get(p)) for p in peers)]
            for result in results
        ],
    )
    print("The server's CPU microseconds a call")
    print_table(["load", *sides], [line(result, "cpu_microseconds") for result in results])


def print_records(title, records):
    def cell(value):
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    print(title)
    headings = [key.replace("_", " ") for key in records[0]]
    print_table(headings, [map(cell, record.values()) for record in records])


main(prog_name="make bench-serving ARGS=")
