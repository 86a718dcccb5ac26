import sys
from os.path import abspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lodserve_kernels import isa
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import byte_size, shown
from lodserve_server.cli.call_arguments import attr_option, lod_option
from lodserve_server.cli.connection import json_option
from lodserve_server.cli.samples import Samples
from lodserve_server.cli.terminal import duration, escaped, print_json, print_lines, print_table

if TYPE_CHECKING:
    from lodserve_server.cli.examination import Examination


@click.command()
@click.argument("path", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--input",
    "words",
    multiple=True,
    metavar="[SLOT=]VALUE",
    help="A real sample, in a form that `call` takes, or a folder of them.",
)
@lod_option
@attr_option
@json_option
def check(
    path: Path, words: tuple[str, ...], lods: tuple[str, ...], attrs: tuple[str, ...], as_json: bool
) -> None:
    """Validate pipelines, and show each step's shapes and time. Needs no server.

    DIR is one pipeline's folder, or a folder of them. Their Python steps run.

    \b
    lodserve check pipelines
    lodserve check pipelines/detect --input Image=cat.jpg --input Image=photos/
    """
    folders = _folders(Path(abspath(path)))  # noqa: PTH100  A link keeps its own name.
    reports, unused = [], [*words, *lods, *attrs]
    for folder in folders:
        examination = _examination(folder)
        reports.append(examination.run(Samples(words, lods, attrs), among_others=len(folders) > 1))
        unused = [word for word in unused if word not in examination.used_words]
        if not as_json:
            _print(reports[-1], first=len(reports) == 1)
    if as_json:
        print_json({"pipelines": reports})
    if any(report["error"] for report in reports):
        sys.exit(1)
    if unused:
        raise InvalidArgumentError(f"no pipeline in {path} takes {shown(unused[0])}")


def examine(folder: Path) -> dict[str, Any]:
    """Loads it as a server with default settings would. Any failure is in the report."""
    return _examination(folder).run(Samples())


def _examination(folder: Path) -> "Examination":
    isa.current()  # First, for a clear error where the kernels are missing.
    from lodserve_server.cli.examination import Examination

    return Examination(folder)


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


def _in_words(facts: Any) -> str:
    if isinstance(facts, list):
        return "list of " + ", ".join(map(_in_words, facts))
    levels = facts["lod_levels"]
    return f"{facts['dtype']} {facts['shape']}" + (f", {levels}-level LoD" if levels else "")


def _sample(sample: dict[str, Any]) -> list[str]:
    if sample["error"]:
        return [sample["input"], "-", f"FAILED: {sample['error']}"]
    shapes = (f"{name} {facts['shape']}" for name, facts in sample["outputs"].items())
    return [sample["input"], duration(sample["seconds"]), ", ".join(shapes)]


def _print(report: dict[str, Any], *, first: bool) -> None:
    verdict = "FAILED" if report["error"] else f"ok, {duration(report['seconds'])}"
    print_lines([*[""] * (not first), f"{report['name']}: {verdict}"])
    if memory := report["memory"]:
        resident, working = (byte_size(memory[f"{k}_bytes"]) for k in ("resident", "working"))
        print_lines([f"version {report['version']}; {resident} loaded, {working} for the dry run"])
    rows = []
    for step in report["steps"]:
        cells = [step["name"], "-" if step["seconds"] is None else duration(step["seconds"])]
        for slot, facts in step["outputs"].items():
            rows.append([*cells, slot, _in_words(facts)])
            cells = ["", ""]
    if rows:
        print_table(["Step", "Time", "Output", "Shape"], rows)
    if report["samples"]:
        print_table(["Sample", "Time", "Result"], map(_sample, report["samples"]))
    if starved := report["steps_without_rows"]:
        advice = "other samples" if report["samples"] else "real samples with --input"
        print_lines(
            [f"These steps saw no rows: {', '.join(starved)}. To test them, give {advice}."]
        )
    print_lines(f"Note: {note}" for note in report["notes"])
    print_lines(f"Warning: {warning}" for warning in report["warnings"])
    if report["error"]:
        click.echo(escaped(f"Error: {report['error']}"), err=True)
