import shutil
import sys
import textwrap
from dataclasses import asdict

import click

from lodserve_kernels import isa
from lodserve_server.cli.checkup.advice import advise
from lodserve_server.cli.checkup.box import Box, Cpu, read_box
from lodserve_server.cli.checkup.runtimes import Runtime, read_runtimes
from lodserve_server.cli.checkup.self_test import self_test
from lodserve_server.cli.connection import json_option
from lodserve_server.cli.terminal import print_json, print_lines, print_table
from lodserve_server.machine.core_plan import CorePlan, format_cpus, plan_cores


@click.command()
@click.option(
    "--cores",
    default="auto",
    show_default=True,
    envvar="LODSERVE_CORES",
    metavar="CORES",
    help="The choice to plan for, as for serve.",
)
@json_option
def doctor(cores: str, as_json: bool) -> None:
    """Examine this box, test every kernel and give advice.

    Run it where the server runs: in the same container, with the same limits.
    """
    isa.current()  # This gives a clear error if the kernels are missing.
    plan = plan_cores(cores)
    box = read_box(plan)
    advice = advise(box, plan)
    runtimes = read_runtimes()
    if not as_json:
        # These come first, as a broken kernel may crash the self-test.
        _print_box(box, plan)
        print_lines([""])
        print_table(["Runtime", "Reads", "State"], map(_runtime_row, runtimes))
    tested = self_test()
    if as_json:
        cpus = [core.cpu for core in plan.cores]
        print_json(
            {
                "box": asdict(box),
                "plan": {"choice": plan.choice, "cpus": cpus, "reason": plan.reason},
                "runtimes": [asdict(runtime) for runtime in runtimes],
                "self_test": {"passed": not tested.failures, **asdict(tested)},
                "advice": advice,
            }
        )
    else:
        print_lines(
            [
                "",
                f"Self-test {'FAILED' if tested.failures else 'passed'}: {tested.checks} checks of "
                f"{len(tested.operators)} operators on {', '.join(tested.isas)}",
                *(f"  {failure}" for failure in tested.failures),
                "",
                "Advice:" if advice else "No advice.",
                *(line for text in advice.values() for line in _bullet(text)),
            ]
        )
    if tested.failures:
        raise click.ClickException(f"{len(tested.failures)} of {tested.checks} checks failed")


def _print_box(box: Box, plan: CorePlan) -> None:
    used, limit = box.memory_used_bytes, box.memory_limit_bytes
    facts = {
        "box": f"{box.model or 'unknown model'} ({box.machine})",
        "versions": ", ".join(f"{name} {box.versions[name]}" for name in ("lodserve", "kernel")),
        "kernels": f"{box.isa} (this CPU runs {', '.join(box.supported_isas)})",
        "pages": f"{box.page_bytes >> 10} KiB",
        "memory": f"{(used or 0) >> 20} of {limit >> 20} MiB in use" if limit else "unknown",
        "heat": "no sensor" if box.celsius is None else f"{box.celsius:.0f} °C",
        "cpuset": format_cpus(core.cpu for core in plan.allowed),
        "quota": f"{plan.quota:g} CPUs" if plan.quota else "none",
        "plan": f"{plan.choice}. {plan.reason}",
    }
    print_lines([*(f"{name:9} {text}" for name, text in facts.items()), ""])
    planned = {core.cpu for core in plan.cores}
    print_table(
        ["CPU", "Class", "Capacity", "MHz", "Max MHz", "Governor", "Use"],
        (_row(cpu, cpu.cpu in planned) for cpu in box.cpus),
    )


def _row(cpu: Cpu, has_worker: bool) -> list[object]:
    use = "worker" if has_worker else "spare" if cpu.allowed else "not allowed"
    readings = (cpu.capacity, cpu.mhz, cpu.max_mhz, cpu.governor)
    return [cpu.cpu, cpu.core_class, *(value or "-" for value in readings), use]


def _runtime_row(runtime: Runtime) -> list[object]:
    state = runtime.problem or ", ".join([str(runtime.version), *runtime.providers])
    return [runtime.name, " ".join(runtime.suffixes), state]


def _bullet(text: str) -> list[str]:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(f"- {text}", width, subsequent_indent="  ", break_on_hyphens=False)
