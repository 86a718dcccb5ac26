import json
import math
import platform
import re
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from bench.gaps import Gaps
from bench.row import OURS
from bench.serving import client_loads, conditions, http_loads, install, loads, printing, targets
from bench.serving.servers import CORES, OUR_HTTP, SERVERS, family, running

# Each table's module, which has its LOADS and a `measure`, and the function that prints it.
TABLES = {
    "loads": (loads, printing.print_loads),
    "clients": (client_loads, printing.print_clients),
    "http": (http_loads, printing.print_http),
}


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--servers", default="", help="A pattern that picks servers, such as lodserve|echo.")
@click.option("--rounds", type=click.IntRange(1), default=7, help="Turns for each side of a row.")
@click.option("--seconds", type=click.FloatRange(0.01, 10), default=0.3, help="A turn's length.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(patterns, servers, rounds, seconds, json_file):
    """Times lodserve beside Triton, MLServer and a bare grpcio echo, on the rows that match.

    A pattern is a regular expression, such as "^4 KB", MB, stream, detect, raw, classify, client,
    HTTP, idle or pinning.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers stop too.
    wanted = re.compile("|".join(patterns)).search
    chosen = [
        (table, load)
        for table, (module, _) in TABLES.items()
        for load in module.LOADS
        if wanted(load.name)
    ]
    set_ups = {side: SERVERS[side] for side in SERVERS if re.search(servers, side, re.I)}
    if not set_ups:
        raise click.UsageError("no server matches")
    if not (chosen or wanted("idle") or wanted("pinning")):
        raise click.UsageError("no row matches")

    gaps = Gaps()
    report = {"machine": platform.machine(), "cores": CORES, "rounds": rounds, "notes": []}
    resting = [side for side in set_ups if wanted("idle") and not side.startswith("Triton,")]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        chosen = with_targets(chosen, folder, gaps, report["notes"])
        pipelines = folder if any(folder.iterdir()) else None
        started = {}
        for side, set_up in set_ups.items():
            if side in resting or any(load.suits(side) for _, load in chosen):
                with gaps.measuring(side):
                    started[side] = stack.enter_context(running(set_up, pipelines))
        for table, load in chosen:
            with gaps.measuring(load.name):
                result = TABLES[table][0].measure(load, started, rounds, seconds)
                report.setdefault(table, []).append({"speedup": loads.speedups(result)} | result)
    for table, (_, show) in TABLES.items():
        if table in report:
            show(report[table], rounds)
    if resting := {side: set_ups[side] for side in resting if side in started}:
        with gaps.measuring("idle"):
            report["idle"] = conditions.idle(resting, math.ceil(rounds / 3))
            printing.print_idle(report["idle"])
    if wanted("pinning"):
        with gaps.measuring("pinning"):
            report["pinning"] = conditions.pinning(math.ceil(rounds / 3))
            printing.print_pinning(report["pinning"])

    report["versions"] = {OURS: install.versions()} | {
        peer: install.versions(install.environment(peer.lower()))
        for peer in ("Triton", "MLServer")
        if peer in map(family, started)
    }
    versions = (
        f"- The environment of {side}: {each}." for side, each in report["versions"].items()
    )
    print(*(f"- {note}" for note in report["notes"]), *versions, sep="\n")
    if json_file:
        json.dump(report | vars(gaps), json_file, indent=2)
    sys.exit(bool(gaps.failed or gaps.skipped.keys() & {OURS, OUR_HTTP}))


def with_targets(chosen, folder, gaps, notes):
    """Installs the pipelines that the chosen loads call, and keeps the loads that have theirs."""
    ready = {"softmax"}
    for target in sorted({load.model for _, load in chosen} - ready):
        names = "; ".join(load.name for _, load in chosen if load.model == target)
        with gaps.measuring(names):
            if note := targets.install(folder / target):
                notes.append(note)
            ready.add(target)
    return [(table, load) for table, load in chosen if load.model in ready]


main(prog_name="make bench-serving ARGS=")
