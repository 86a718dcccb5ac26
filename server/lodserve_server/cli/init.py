import filecmp
import shlex
import shutil
from os.path import abspath, lexists
from pathlib import Path

import click

from lodserve_kernels import isa
from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.check import examine
from lodserve_server.cli.terminal import escaped, print_lines


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--raw", is_flag=True, help="Take tensors, even for an input shaped like an image.")
@click.option(
    "--labels",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A classifier's class names. The pipeline then gives the best five.",
)
def init(model: Path, folder: Path | None, raw: bool, labels: Path | None) -> None:
    """Write a starting pipeline for an ONNX model. Overwrites nothing.

    DIR gets a pipeline.toml and a copy of the model. Its name, by default the model's, becomes the
    pipeline's.
    """
    isa.current()  # This raises a clear error in an install without the kernels.
    from lodserve_server.cli.classifier import as_classifier
    from lodserve_server.cli.starter import Starter
    from lodserve_server.pipelines.loading import FILE_NAME
    from lodserve_server.runtimes.opening import open_model

    folder = folder or Path(model.stem)
    whole, path = Path(abspath(folder)), folder / FILE_NAME  # noqa: PTH100
    if lexists(path):
        raise InvalidArgumentError(f"{path} already exists; choose another folder")
    opened = open_model(model)
    file = _name_in(folder, model, "model.ort" if model.suffix.lower() == ".ort" else "model.onnx")
    files = {
        folder / source.relative_to(model.parent): source for source in opened.weight_files(model)
    }
    remarks = [f"Note: {each}." for each in opened.notes]
    remarks += [f"Warning: {each}." for each in opened.warnings]
    classifier = None
    if labels:
        labels_file = _name_in(folder, labels, f"labels{labels.suffix}")
        files[folder / labels_file] = labels
        try:
            if raw:
                raise InvalidArgumentError("--raw gives the model's own results")
            classifier = as_classifier(opened, labels_file)
        except InvalidArgumentError as error:
            remarks.append(f"Copied {labels_file}, but no step uses it yet: {error}.")
    texts = Starter(opened, file, raw, classifier).texts()
    try:
        _copy({folder / file: model} | files)
        path.touch(exist_ok=False)
        # The first text comes again at the end, so that it is the one kept if none passes.
        for text in [*texts, texts[0]]:
            path.write_text(text, "utf-8")
            if not (problem := examine(whole)["error"]):
                break
    except OSError as error:
        raise InvalidArgumentError(f"{error.filename or folder}: {error.strerror}") from None
    if problem:
        advice = "; give its inputs an example that the model accepts" * ("step model" in problem)
        raise click.ClickException(escaped(f"wrote {path}, but it fails{advice}. {problem}"))
    print_lines(
        [
            *remarks,
            f"Wrote {path}. Edit it, then:",
            f"  lodserve check {shlex.quote(str(folder))}",
            f"  lodserve serve --pipelines {shlex.quote(str(whole.parent))}",
        ]
    )


def _name_in(folder: Path, source: Path, usual: str) -> str:
    """A file that is already in the folder keeps its name."""
    return source.name if source.parent.resolve() == folder.resolve() else usual


def _copy(sources: dict[Path, Path]) -> None:
    """Copies each source to its path. Copies nothing if that would replace a different file."""
    for path, source in sources.items():
        if lexists(path) and not filecmp.cmp(path, source, shallow=False):
            raise InvalidArgumentError(f"{path} already exists; choose another folder")
    for path, source in sources.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path)
