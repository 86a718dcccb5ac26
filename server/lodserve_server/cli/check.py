import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from os.path import abspath
from pathlib import Path
from time import perf_counter
from typing import Any

import click

from lodserve_kernels import isa
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.tensor import Tensor
from lodserve_server.cli.connection import json_option
from lodserve_server.cli.terminal import duration, escaped, print_json, print_lines, print_table
from lodserve_server.machine.core_plan import plan_cores
from lodserve_server.machine.defaults import default_settings

_WARM_RUNS, _WARM_SECONDS = 5, 1.0


@click.command()
@click.argument("path", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@json_option
def check(path: Path, as_json: bool) -> None:
    """Validate pipelines, and show each step's shapes and time. Needs no server.

    DIR is one pipeline's folder, or a folder of them. Their Python steps run.
    """
    reports = []
    for folder in _folders(Path(abspath(path))):  # noqa: PTH100  A link keeps its own name.
        reports.append(examine(folder))
        if not as_json:
            _print(reports[-1], first=len(reports) == 1)
    if as_json:
        print_json({"pipelines": reports})
    if any(report["error"] for report in reports):
        sys.exit(1)


def examine(folder: Path) -> dict[str, Any]:
    """Loads it as a server with default settings would. Any failure is in the report."""
    isa.current()  # First, for a clear error where the kernels are missing.
    from lodserve_server.calls.resources import resources_for
    from lodserve_server.pipelines.dry_run import dry_run
    from lodserve_server.pipelines.loading import FILE_NAME, load_pipeline
    from lodserve_server.pipelines.step import Run

    steps: list[dict[str, Any]] = []
    report: dict[str, Any] = {"name": folder.name, "error": None, "seconds": None, "steps": steps}
    report |= {"warnings": [], "notes": []}

    def observe(name: str, outputs: Mapping[str, Tensor | list[Tensor]]) -> None:
        facts = {slot: _facts(value) for slot, value in outputs.items()}
        steps.append({"name": name, "seconds": None, "outputs": facts})

    resources = resources_for(default_settings(), plan_cores("auto"))
    try:
        with redirect_stdout(sys.stderr):  # A Python step may print.
            pipeline = load_pipeline(folder, resources)
            arguments = dry_run(pipeline, observe).arguments
            runs, give_up = list[Run](), perf_counter() + _WARM_SECONDS
            while not runs or (len(runs) < _WARM_RUNS and perf_counter() < give_up):
                runs.append(Run(arguments))
                pipeline.run(runs[-1])
    except Exception as error:
        cause = str(error)
        if not isinstance(error, LodserveError):
            cause = f"{folder.name}/{FILE_NAME}: {type(error).__name__}: {error}"
        return report | {"error": cause + _line_of_code(error, folder)}
    report |= {"warnings": pipeline.findings.warnings, "notes": pipeline.findings.notes}
    for step in steps:
        step["seconds"] = min(run.step_seconds[step["name"]] for run in runs)
    return report | {"seconds": sum(step["seconds"] for step in steps)}


def _folders(path: Path) -> list[Path]:
    isa.current()
    from lodserve_server.pipelines.loading import FILE_NAME

    try:
        if path.name == FILE_NAME or (path / FILE_NAME).exists():
            return [path if path.is_dir() else path.parent]
        if not path.is_dir():
            raise InvalidArgumentError(f"{path} is not a folder; for a model, see lodserve init")
        folders = sorted(f for f in path.iterdir() if f.is_dir() and not f.name.startswith("."))
        found = [folder for folder in folders if (folder / FILE_NAME).exists()]
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {error.filename}: {error.strerror}") from None
    if not found:
        raise InvalidArgumentError(f"neither {path} nor a folder in it has a {FILE_NAME}")
    for folder in folders:
        if folder not in found and folder.name != "__pycache__":
            click.echo(escaped(f"Skipped {folder.name}: it has no {FILE_NAME}"), err=True)
    return found


def _line_of_code(error: Exception, folder: Path) -> str:
    """Where in the pipeline's own Python it was raised, if it was."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    places = [(Path(frame.f_globals.get("__file__", "")), line) for frame, line in frames]
    own = [f" ({file.name}, line {line})" for file, line in places if file.parent == folder]
    return own[-1] if own else ""


def _facts(value: Tensor | list[Tensor]) -> Any:
    if isinstance(value, list):
        return [_facts(tensor) for tensor in value]
    shape = list(value.data.shape)
    return {"dtype": dtype_name(value.data), "shape": shape, "lod_levels": len(value.lod)}


def _in_words(facts: Any) -> str:
    if isinstance(facts, list):
        return "list of " + ", ".join(map(_in_words, facts))
    levels = facts["lod_levels"]
    return f"{facts['dtype']} {facts['shape']}" + (f", {levels}-level LoD" if levels else "")


def _print(report: dict[str, Any], *, first: bool) -> None:
    verdict = "FAILED" if report["error"] else f"ok, {duration(report['seconds'])}"
    print_lines([*[""] * (not first), f"{report['name']}: {verdict}"])
    rows = []
    for step in report["steps"]:
        cells = [step["name"], "-" if step["seconds"] is None else duration(step["seconds"])]
        for slot, facts in step["outputs"].items():
            rows.append([*cells, slot, _in_words(facts)])
            cells = ["", ""]
    if rows:
        print_table(["Step", "Time", "Output", "Shape"], rows)
    print_lines(f"Note: {note}" for note in report["notes"])
    print_lines(f"Warning: {warning}" for warning in report["warnings"])
    if report["error"]:
        click.echo(escaped(f"Error: {report['error']}"), err=True)
