import shlex
from os.path import abspath, lexists
from pathlib import Path

import click

from lodserve_kernels import isa
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.check import examine
from lodserve_server.cli.terminal import escaped, print_lines


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--raw", is_flag=True, help="Take and give the model's own tensors.")
@click.option(
    "--labels",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The class names of a classifier or a detector, in place of the model's own.",
)
@click.option("--track", is_flag=True, help="Give a detector's boxes ids that last across frames.")
@click.option("--runtime", metavar="NAME", help="What runs the model. By default its suffix says.")
def init(
    model: Path,
    folder: Path | None,
    raw: bool,
    labels: Path | None,
    track: bool,
    runtime: str | None,
) -> None:
    """Write a starting pipeline for a model. Overwrites nothing.

    MODEL is an .onnx, .ort, .xml, .param, .tflite or .pdmodel file, or a folder with one. DIR gets
    a pipeline.toml and a copy of the model. Its name, by default MODEL's, becomes the pipeline's.
    An export of Ultralytics gets its whole pipeline, with its labels.
    """
    isa.current()  # This raises a clear error in an install without the kernels.
    from lodserve_server.cli.starting.model_files import copy, find_model
    from lodserve_server.cli.starting.plan import Plan
    from lodserve_server.pipelines.loading import FILE_NAME

    name = Path(abspath(model)).name if model.is_dir() else model.stem  # noqa: PTH100
    folder = folder or Path(name.removesuffix(".ncnn"))
    whole, path = Path(abspath(folder)), folder / FILE_NAME  # noqa: PTH100
    if lexists(path):
        raise InvalidArgumentError(f"{path} already exists; choose another folder")
    try:
        plan = Plan(find_model(model), folder, runtime, labels, raw=raw)
        if track:
            plan.add_tracking()
        copy(plan.files)
        path.touch(exist_ok=False)
        # The first draft comes again at the end, so that it is the one kept if none passes.
        for draft in [*plan.drafts, plan.drafts[0]]:
            path.write_text(draft.text(), "utf-8")
            if not (problem := examine(whole)["error"]):
                break
    except OSError as error:
        raise InvalidArgumentError(f"{error.filename or folder}: {error.strerror}") from None
    print_lines([*plan.remarks, *draft.remarks])
    if problem:
        advice = "; give its inputs an example that the model accepts" * ("step model" in problem)
        raise click.ClickException(escaped(f"wrote {path}, but it fails{advice}. {problem}"))
    print_lines(
        [
            f"Wrote {path}. Edit it, then:",
            f"  lodserve check {shlex.quote(str(folder))}",
            f"  lodserve serve --pipelines {shlex.quote(str(whole.parent))}",
        ]
    )
