import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from bench import data
from bench.arm import calls
from bench.arm.loops import CPUS, Memory, profile
from bench.row import OURS
from bench.tables import figure, print_table, ratio

# A loop is hot from this share of a call, and scalar below this share of vector instructions.
HOT, SCALAR = 0.05, 0.2
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--build", type=FOLDER, required=True, hidden=True)
@click.option("--calls", "only_calls", is_flag=True, help="Count only whole served calls.")
@click.option(
    "--runtime",
    "runtimes",
    type=click.Choice(sorted({runtime for runtime, _ in calls.SIDES})),
    multiple=True,
    help="Count `detect` only on this runtime and on ONNX Runtime.",
)
@click.option("--checkout", type=FOLDER, default=".", help="Build and count this other checkout.")
@click.option("--listing", is_flag=True, help="Also print the instructions of our hot loops.")
@click.option("--check", is_flag=True, help="Fail on a scalar hot loop, or a missed target.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(patterns, build, only_calls, runtimes, checkout, listing, check, json_file):
    """Estimates the speed on Arm of the kernels, and of whole served calls.

    For a kernel, counts what one call executes under qemu, outside the Python interpreter, and has
    llvm-mca model the loops. The models know neither cache misses nor mispredicted branches.
    PATTERNS choose among the kernels' rows, and leave out the served calls.

    For `softmax`, a stream's frame and `detect`, counts all that a server executes for one call, as
    a Cortex-A76, and shows it by stage. The interpreter counts, and the server's timers do not.
    """
    if only_calls and patterns:
        raise click.UsageError("PATTERNS choose among the kernels, which --calls leaves out")
    if only_calls and not data.FOLDER:
        raise click.ClickException(calls.NEEDS)
    results, missed = ([], []) if only_calls else report_kernels(patterns, build, listing)
    if not patterns and data.FOLDER:
        counted = calls.measure(build, checkout, Path(data.FOLDER), runtimes)
        missed += calls.report(counted)
        results += counted
    elif not patterns:
        print(f"\nSkipped: {calls.NEEDS}")
    if json_file:
        json.dump(results, json_file, indent=2)
    errors = [f"{r['name']}: {r['error']}" for r in results if "error" in r]
    sys.exit("\n".join(errors) or int(check and bool(missed)))


def report_kernels(patterns, build, listing):
    """Returns the results, and the targets that they miss."""
    results = list(measure(patterns, build))
    if not results:
        raise click.UsageError(f"no row matches {' or '.join(patterns)}")
    measured = [result for result in results if "error" not in result]
    if measured:
        print_calls(measured)
        print_loops(measured, listing)
    missed = [f"{result['name']}: {miss}" for result in measured for miss in misses(result)]
    print("\n".join(missed) or "No hot loop is scalar, and no peer runs fewer instructions.")
    return results, missed


def measure(patterns, build):
    with tempfile.TemporaryDirectory(dir=build) as folder:
        environment = os.environ | {
            "QEMU_PLUGIN": str(build / "trace.so"),
            "LODSERVE_TRACE": f"{folder}/trace",
        }
        command = [build / "python", "-m", "bench.arm.guest", folder, *patterns]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as guest:
            for result in map(json.loads, guest.stdout):
                yield result if "error" in result else profiled(**result)
        if guest.returncode:
            raise click.ClickException(f"the emulated Python ended with {guest.returncode}")


def profiled(traces, maps, **result):
    """Of two traces in a column, the shorter counts."""
    memory, sides = Memory(maps), {}
    for column, trace in traces:
        side = profile(trace, memory)
        Path(trace).unlink()
        side["loops"] = [
            {"name": memory.name(loop.pop("head"))} | loop
            for loop in side["loops"]
            if loop["share"] >= HOT
        ]
        sides[column] = min(side, sides.get(column, side), key=lambda side: side["instructions"])
    return result | {"sides": sides}


def misses(result):
    ours = result["sides"][OURS]
    for loop in ours["loops"]:
        if loop["vector"] < SCALAR:
            yield f"{loop['name']} is scalar, and {loop['share']:.0%} of the call"
    for column, side in result["sides"].items():
        if side["instructions"] < ours["instructions"]:
            yield f"{column} runs fewer instructions"


def print_calls(results):
    lines = []
    for result in results:
        for column, side in result["sides"].items():
            counts = side["instructions"], *side["cycles"].values()
            lines.append(
                [
                    *([result["name"], result["data"]] if column == OURS else ["", ""]),
                    column,
                    *(f"{count / result['elements']:.2f}" for count in counts),
                    ratio(side["instructions"] / result["sides"][OURS]["instructions"]),
                    f"{side['vector']:.0%}",
                    f"{side['modelled']:.0%}",
                ]
            )
    print(
        "Estimates for Arm: instructions and modelled cycles for each element of the largest input"
    )
    headings = ["work", "data", "side", "instructions", *CPUS, "instructions / ours"]
    print_table([*headings, "vector", "modelled"], lines)
    print("Peers:", ", ".join(map(" ".join, results[0]["versions"].items())))


def print_loops(results, listing):
    loops = [(r["name"], loop) for r in results for loop in r["sides"][OURS]["loops"]]
    lines = [
        [
            work,
            loop["name"],
            f"{loop['share']:.0%}",
            f"{loop['vector']:.0%}",
            *(figure(loop[key]) for key in ("instructions", "stack_accesses", "vector_moves")),
            *map(figure, loop["cycles"].values()),
        ]
        for work, loop in loops
    ]
    print(f"\nOur loops with {HOT:.0%} of a call or more: instructions and modelled cycles a lap")
    counts = ["instructions", "stack accesses", "vector moves"]
    print_table(["work", "loop", "of the call", "vector", *counts, *CPUS], lines)
    for work, loop in loops if listing else ():
        print(f"{work}: {loop['name']}", *loop["text"], sep="\n    ", end="\n\n")


main(prog_name="make bench-arm ARGS=")
