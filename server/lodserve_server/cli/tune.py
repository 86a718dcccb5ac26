import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from lodserve_kernels import isa
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.call_arguments import attr_option, lod_option
from lodserve_server.cli.connection import json_option
from lodserve_server.cli.samples import Samples
from lodserve_server.cli.terminal import print_json, print_lines, progress_bar

if TYPE_CHECKING:
    from lodserve_server.cli.tuning.tuned_folder import TunedFolder


@click.command()
@click.argument("path", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--input",
    "words",
    multiple=True,
    metavar="[SLOT=]VALUE",
    help="A real sample, in a form that `call` takes, or a folder of them. Give 20 or more.",
)
@lod_option
@attr_option
@click.option("--write", is_flag=True, help="Apply the winner. The original model stays.")
@click.option("--undo", is_flag=True, help="Take back what --write did.")
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    help="The least agreement with float32 that passes.  [default: 0.95 to 0.99, by measure]",
)
@click.option(
    "--cores",
    default="auto",
    show_default=True,
    envvar="LODSERVE_CORES",
    metavar="CORES",
    help="The server's --cores.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=180,
    show_default=True,
    metavar="SECONDS",
    help="How long a candidate may take to convert, to load, or to answer.",
)
@json_option
def tune(
    path: Path,
    words: tuple[str, ...],
    lods: tuple[str, ...],
    attrs: tuple[str, ...],
    write: bool,
    undo: bool,
    min_agreement: float | None,
    cores: str,
    timeout: float,
    as_json: bool,
) -> None:
    """Find the fastest correct way to run a pipeline's models on this box. Needs no server.

    It tries runtimes, precisions, int8 and fixed shapes, and compares the results with float32's.

    \b
    lodserve tune pipelines/detect --input Image=photos/
    lodserve tune pipelines/detect --input Image=photos/ --write
    lodserve tune pipelines/detect --undo
    """
    if undo and (words or write):
        raise click.UsageError("--undo goes with neither --input nor --write")
    if not (undo or words):
        raise click.UsageError("give real samples with --input, such as --input Image=photos/")
    folder = _open(path, writable=write or undo)
    if undo:
        _undo(folder, as_json=as_json)
        return

    from lodserve_server.calls.resources import resources_for
    from lodserve_server.cli.tuning.report import as_report, print_report
    from lodserve_server.cli.tuning.search import Search
    from lodserve_server.machine.core_plan import plan_cores
    from lodserve_server.machine.defaults import default_settings

    resources = resources_for(default_settings(), plan_cores(cores))
    with _cleaning_up_on_signals(), TemporaryDirectory(prefix="lodserve-tune-") as scratch:
        search = Search(folder, resources, Path(scratch), timeout)
        with progress_bar(1) as show:
            show(0, "running the samples in float32")
            search.prepare(Samples(words, lods, attrs), min_agreement)
            search.run(show)
        if written := write and any(step.winner is not step.current for step in search.steps):
            folder.write(
                {step.name: step.winner.keys for step in search.steps},
                {step.name: step.winner.files for step in search.steps},
            )
    report = as_report(folder.path.name, search, written=written)
    (print_json if as_json else print_report)(report)


def _open(path: Path, *, writable: bool) -> "TunedFolder":
    isa.current()  # First, for a clear error where the kernels are missing.
    if missing := [name for name in ("tomlkit", "onnx", "onnxruntime") if not find_spec(name)]:
        raise InvalidArgumentError(
            f"this needs {missing[0]}: install lodserve with its extra [tune]"
        )
    from lodserve_server.cli.tuning.tuned_folder import TunedFolder
    from lodserve_server.pipelines.loading import FILE_NAME

    path = Path(os.path.abspath(path))  # noqa: PTH100  A link keeps its own name.
    folder = path.parent if path.name == FILE_NAME else path
    if not os.path.exists(folder / FILE_NAME):  # noqa: PTH110  This one never raises.
        raise InvalidArgumentError(f"{path} has no {FILE_NAME}; give the folder of one pipeline")
    if writable and not os.access(folder, os.W_OK):
        raise InvalidArgumentError(f"cannot write to {folder}")
    return TunedFolder(folder)


def _undo(folder: "TunedFolder", *, as_json: bool) -> None:
    kept = folder.undo()
    warnings = [
        f"step {name} stays as it is: you changed its setting after tuning" for name in kept
    ]
    if as_json:
        print_json({"name": folder.path.name, "warnings": warnings})
    else:
        print_lines(f"Warning: {warning}" for warning in warnings)
        print_lines([f"Undid the tuning of {folder.path.name}{', but for that' * bool(kept)}."])


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """By default these signals would end the process at once, and leave its temporary files."""
    before = {
        number: signal.signal(number, lambda received, _: sys.exit(128 + received))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
