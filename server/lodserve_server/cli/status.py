import time
from collections.abc import Sequence

import click

from lodserve_proto.v1.inference_pb2 import PipelineStatus, StatusResponse, TargetStats, Worker
from lodserve_proto.wording import byte_size
from lodserve_server.cli.activity import percentile_cells
from lodserve_server.cli.connection import (
    access_options,
    address_option,
    checked_seconds,
    connected,
    json_option,
    timeout_option,
)
from lodserve_server.cli.terminal import duration, print_json, print_lines, print_table
from lodserve_server.transports.documents import PERCENTILES, percentiles, status_document

# A hung server should not leave old figures on the screen for long.
_WATCH_TIMEOUT = 5.0


@click.command()
@click.option("--watch", "watching", is_flag=True, help="Show each interval, until Ctrl-C.")
@click.option(
    "--interval",
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    callback=checked_seconds,
    help="The time between views of --watch.",
)
@click.option(
    "--count", type=click.IntRange(1, 10**9), metavar="N", help="Watch, and stop after N views."
)
@address_option
@access_options
@timeout_option
@json_option
def status(
    watching: bool,
    interval: float,
    count: int | None,
    address: str | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Show a server's workers, pipelines, load and calls."""
    if watching or count:
        from lodserve_server.cli.status_watch import watch

        with connected(address, min(timeout, _WATCH_TIMEOUT)) as client:
            watch(client, interval, count, as_json)
        return
    with connected(address, timeout) as client:
        state = client.status()
    bounds = state.duration_bounds_seconds
    if as_json:
        print_json(status_document(state))
        return
    print_lines(
        [
            f"lodserve {state.version}, up for {duration(state.uptime_seconds)}",
            f"kernels  {state.isa}",
            f"cores    {state.core_plan.choice}. {state.core_plan.reason}",
            f"load     {state.in_flight} in flight, {state.queue_depth} queued",
            *_states(state),
            "",
        ]
    )
    print_table(["Worker", "CPU", "Class", "Pinned", "Jobs", "Busy"], map(_worker, state.workers))
    if state.pipelines:
        click.echo()
        headings = ["Pipeline", "State", "Version", "Loaded", "Memory", "Error"]
        print_table(headings, map(_pipeline, state.pipelines))
        print_lines(f"Warning: {p.name}: {text}" for p in state.pipelines for text in p.warnings)
    if state.targets:
        click.echo()
        rows = [_target(stats, bounds) for stats in state.targets]
        print_table(["Target", "OK", "Mean", *PERCENTILES, "Failed"], rows)


def _states(state: StatusResponse) -> list[str]:
    if not (state.session_states or state.stream_states):
        return []
    owners = f"{state.session_states} of sessions, {state.stream_states} of streams"
    return [f"states   {owners}, {byte_size(state.state_bytes)}"]


def _worker(worker: Worker) -> list[object]:
    pinned = "yes" if worker.pinned else f"no: {worker.pin_error}" if worker.pin_error else "no"
    busy = duration(worker.busy_seconds)
    return [worker.name, worker.cpu, worker.core_class, pinned, worker.jobs, busy]


def _pipeline(pipeline: PipelineStatus) -> list[object]:
    if not pipeline.ready:
        state = "broken" if pipeline.error else "loading"
        return [pipeline.name, state, "-", "-", "-", pipeline.error]
    loaded = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(pipeline.loaded_at))
    state = "old version serves" if pipeline.error else "ready"
    memory = f"{byte_size(pipeline.resident_bytes)} + {byte_size(pipeline.working_bytes)}"
    return [pipeline.name, state, pipeline.version, loaded, memory, pipeline.error]


def _target(stats: TargetStats, bounds: Sequence[float]) -> list[object]:
    timed = sum(stats.duration_counts)
    failed = [f"{n} {code}" for code, n in sorted(stats.requests.items()) if n and code != "OK"]
    mean = duration(stats.duration_sum_seconds / timed) if timed else "-"
    cells = percentile_cells(percentiles(stats.duration_counts, bounds), bounds)
    return [stats.target, stats.requests.get("OK", 0), mean, *cells, ", ".join(failed) or 0]
