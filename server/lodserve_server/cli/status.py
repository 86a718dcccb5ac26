import click

from lodserve_proto.v1.inference_pb2 import TargetStats, Worker
from lodserve_server.cli.connection import address_option, connected, json_option, timeout_option
from lodserve_server.cli.terminal import as_plain, print_json, print_lines, print_table


@click.command()
@address_option
@timeout_option
@json_option
def status(address: str | None, timeout: float, as_json: bool) -> None:
    """Show a server's workers, load and calls."""
    with connected(address, timeout) as client:
        state = client.status()
    if as_json:
        print_json(as_plain(state))
        return
    print_lines(
        [
            f"lodserve {state.version}, up for {_duration(state.uptime_seconds)}",
            f"kernels  {state.isa}",
            f"cores    {state.core_plan.choice}. {state.core_plan.reason}",
            f"load     {state.in_flight} in flight, {state.queue_depth} queued",
            "",
        ]
    )
    print_table(["Worker", "CPU", "Class", "Pinned", "Jobs", "Busy"], map(_worker, state.workers))
    if state.targets:
        click.echo()
        print_table(["Target", "OK", "Mean", "Failed"], map(_target, state.targets))


def _worker(worker: Worker) -> list[object]:
    pinned = "yes" if worker.pinned else f"no: {worker.pin_error}" if worker.pin_error else "no"
    busy = _duration(worker.busy_seconds)
    return [worker.name, worker.cpu, worker.core_class, pinned, worker.jobs, busy]


def _target(stats: TargetStats) -> list[object]:
    timed = sum(stats.duration_counts)
    failed = [f"{n} {code}" for code, n in sorted(stats.requests.items()) if n and code != "OK"]
    mean = _duration(stats.duration_sum_seconds / timed) if timed else "-"
    return [stats.target, stats.requests.get("OK", 0), mean, ", ".join(failed) or 0]


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.2f} ms"
