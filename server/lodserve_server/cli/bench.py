from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import click

from lodserve_kernels import isa
from lodserve_kernels.registry import OPERATORS, find_operator
from lodserve_proto.errors import InvalidArgumentError, UnavailableError
from lodserve_proto.v1.target_pb2 import Target
from lodserve_server.cli.call_arguments import attr_option, lod_option, read_attrs, read_inputs
from lodserve_server.cli.checkup.box import hottest, read_box
from lodserve_server.cli.checkup.cases import Case
from lodserve_server.cli.checkup.load import load
from lodserve_server.cli.checkup.timing import time_kernel
from lodserve_server.cli.checkup.workloads import WORKLOADS
from lodserve_server.cli.connection import access_options, connected, json_option, timeout_option
from lodserve_server.cli.terminal import (
    duration,
    print_json,
    print_lines,
    print_table,
    progress_bar,
)
from lodserve_server.machine.core_plan import plan_cores
from lodserve_server.machine.topology import Core
from lodserve_server.transports.describe import describe
from lodserve_server.transports.documents import PERCENTILES, as_plain

FORMAT_VERSION = 1

_KERNEL_SECONDS, _SERVER_SECONDS, _LONGEST_SECONDS = 1.0, 10.0, 600
_CONCURRENCY = 4

# The operator or pipeline, the workload's name, and what builds it.
_Workload = tuple[str, str, Callable[[], Case]]


@click.command()
@click.argument("target", required=False)
@click.argument("words", nargs=-1, metavar="[SLOT=VALUE]...")
@lod_option
@attr_option
@click.option(
    "--duration",
    "seconds",
    type=float,
    metavar="SECONDS",
    help=f"{_KERNEL_SECONDS:g} for each kernel row, or {_SERVER_SECONDS:g} for a server.",
)
@click.option("--cores", metavar="CORES", help="Time only these cores' classes; as for serve.")
# This option ignores LODSERVE_ADDRESS, so that nobody loads a live server by accident.
@click.option("--address", metavar="HOST:PORT", help="Load this server instead.")
@click.option(
    "--concurrency",
    type=click.IntRange(1, 256),
    metavar="N",
    help=f"Calls in flight to the server; {_CONCURRENCY} unless given.",
)
@access_options
@timeout_option
@json_option
def bench(
    target: str | None,
    words: tuple[str, ...],
    lods: tuple[str, ...],
    attrs: tuple[str, ...],
    seconds: float | None,
    cores: str | None,
    address: str | None,
    concurrency: int | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Time the kernels on each class of cores, or load a server.

    TARGET picks one operator's workloads, or takes inputs as `lodserve call` does.

    \b
    lodserve bench --json > bench.json
    lodserve bench --address localhost:8001 --concurrency 16
    """
    if seconds is not None and not 0 < seconds <= _LONGEST_SECONDS:
        raise click.UsageError(f"--duration {seconds:g} must be above 0, up to {_LONGEST_SECONDS}")
    if address == "":
        raise click.UsageError("--address is empty, but must be HOST:PORT")
    if address is None and concurrency:
        raise click.UsageError("--concurrency is for a server: give its --address")
    if address is not None and cores:
        raise click.UsageError("--cores is for this box's kernels: leave out --address")
    if not target and (lods or attrs):
        raise click.UsageError("--lod and --attr need a TARGET and its inputs")

    if address is None:
        isa.current()  # This gives a clear error if the kernels are missing.
        if target:
            declaration = describe("operator", find_operator(target).signature)
            workloads = _workloads(declaration, words, lods, attrs)
        else:
            workloads = [row for name in WORKLOADS for row in _built_in(name)]
        report = _time_kernels(workloads, cores, seconds or _KERNEL_SECONDS)
    else:
        with connected(address, timeout, retries=0) as client:
            declaration = client.describe(target or "softmax")
            name, workload, build = _workloads(declaration, words, lods, attrs)[0]
            state, span = client.status(), seconds or _SERVER_SECONDS
            before = hottest()
            with progress_bar(span) as show:
                callers = concurrency or _CONCURRENCY
                result = load(client, build(), callers, span, lambda done: show(done, name))
        # Users publish the JSON, so it leaves out a pipeline's name.
        public_name = name if name in OPERATORS or not as_json else "(pipeline)"
        report = {
            "mode": "server",
            "server": {
                "version": state.version,
                "isa": state.isa,
                "core_plan": as_plain(state.core_plan),
                "workers": [
                    {"cpu": w.cpu, "core_class": w.core_class, "pinned": w.pinned}
                    for w in state.workers
                ],
            },
            "box": _own_box(),
            "celsius": {"before": before, "after": hottest()},
            "results": [{"target": public_name, "workload": workload, **result}],
        }

    if as_json:
        print_json({"lodserve_bench_format": FORMAT_VERSION, **report})
    else:
        _print(report)
    if errors := report["results"][0].get("errors"):
        counts = ", ".join(f"{count} {code}" for code, count in errors.items())
        raise click.ClickException(f"calls failed: {counts}")


def _workloads(
    target: Target, words: Sequence[str], lods: Sequence[str], attrs: Sequence[str]
) -> list[_Workload]:
    if not (words or lods or attrs):
        return _built_in(target.name)
    try:
        case = Case(target.name, read_inputs(target, words, lods), read_attrs(target, attrs))
    except InvalidArgumentError as error:
        raise error.within(target.name) from None
    return [(target.name, "given inputs", lambda: case)]


def _built_in(target: str) -> list[_Workload]:
    if target not in WORKLOADS:
        raise InvalidArgumentError(
            f"{target} has no built-in workload: give its inputs, as for lodserve call"
        )
    return [(target, name, build) for name, build in WORKLOADS[target].items()]


def _time_kernels(workloads: list[_Workload], choice: str | None, seconds: float) -> dict[str, Any]:
    plan = plan_cores(choice or "all")
    box = read_box(plan)
    usable = {core.cpu for core in (plan.cores if choice else plan.allowed)}
    # Each class is timed on its last CPU, because CPU 0 takes most interrupts.
    last = {cpu.core_class: cpu.cpu for cpu in box.cpus if cpu.cpu in usable}
    cores = [Core(cpu, core_class, None, None) for core_class, cpu in sorted(last.items())]
    results: list[dict[str, Any]] = []
    with progress_bar(len(workloads) * len(cores)) as show:
        for target, name, build in workloads:
            case = build()
            for core in cores:
                show(len(results), f"{target} on CPU {core.cpu}".ljust(28))
                timed = time_kernel(case, core, seconds)
                results.append({"target": target, "workload": name, **timed})
    return {
        "mode": "kernels",
        "box": asdict(box),
        "celsius": {"before": box.celsius, "after": hottest()},
        "results": results,
    }


def _own_box() -> dict[str, Any] | None:
    """None on a laptop that has only the client."""
    try:
        isa.current()
    except UnavailableError:
        return None
    return asdict(read_box(plan_cores("all")))


def _print(report: dict[str, Any]) -> None:
    results = report["results"]
    if server := report.get("server"):
        title = f"lodserve {server['version']}, {server['isa']}, {len(server['workers'])} workers"
        title += f"; {results[0]['concurrency']} in flight for {duration(results[0]['seconds'])}"
        column, cells = "Failed", [sum(results[0]["errors"].values())]
    else:
        box = report["box"]
        title = f"{box['model'] or box['machine']}, {box['isa']}, one worker"
        column, cells = "CPU", [f"{r['cpu']}{'' if r['pinned'] else ' unpinned'}" for r in results]
    print_lines([title, ""])
    rows = [
        [
            f"{result['target']}, {result['workload']}",
            cell,
            f"{result['calls_per_second']:.1f}",
            *(
                duration(result["latency_seconds"][p]) if result["calls"] else "-"
                for p in PERCENTILES
            ),
        ]
        for result, cell in zip(results, cells, strict=True)
    ]
    print_table(["Workload", column, "Calls/s", *PERCENTILES], rows)
    if None not in (heat := report["celsius"]).values():
        print_lines(["", f"This box went from {heat['before']:.0f} to {heat['after']:.0f} °C."])
