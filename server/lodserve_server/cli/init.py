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

# These sizes are tried in turn for a model's open dimensions. Many models fail unless such a
# dimension is large, or a multiple of their stride.
_FREE_SIZES = (1, 64, 256, 640)


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--raw", is_flag=True, help="Take tensors, even for an input shaped like an image.")
def init(model: Path, folder: Path | None, raw: bool) -> None:
    """Write a starting pipeline for an ONNX model. Overwrites nothing.

    DIR gets a pipeline.toml and a copy of the model. Its name, by default the model's, becomes the
    pipeline's.
    """
    isa.current()  # This raises a clear error in an install without the kernels.
    from lodserve_server.cli.starter import starter_toml
    from lodserve_server.pipelines.loading import FILE_NAME
    from lodserve_server.runtimes.onnx_files import weight_files
    from lodserve_server.runtimes.onnx_runtime import OnnxModel

    folder = folder or Path(model.stem)
    whole, path = Path(abspath(folder)), folder / FILE_NAME  # noqa: PTH100
    if lexists(path):
        raise InvalidArgumentError(f"{path} already exists; choose another folder")
    opened = OnnxModel(model)
    file = model.name if model.parent.resolve() == folder.resolve() else "model.onnx"
    texts = dict.fromkeys(starter_toml(opened, file, raw=raw, free_size=n) for n in _FREE_SIZES)
    weights = {folder / source.relative_to(model.parent): source for source in weight_files(model)}
    try:
        _copy({folder / file: model} | weights)
        path.touch(exist_ok=False)
        # The first text comes again at the end, so that it is the one kept if none passes.
        for text in [*texts, next(iter(texts))]:
            path.write_text(text, "utf-8")
            if not (problem := examine(whole)["error"]):
                break
    except OSError as error:
        raise InvalidArgumentError(f"{error.filename or folder}: {error.strerror}") from None
    if problem:
        advice = "give its inputs an example that the model accepts"
        raise click.ClickException(escaped(f"wrote {path}, but it fails; {advice}. {problem}"))
    print_lines(
        [
            f"Wrote {path}. Edit it, then:",
            f"  lodserve check {shlex.quote(str(folder))}",
            f"  lodserve serve --pipelines {shlex.quote(str(whole.parent))}",
        ]
    )


def _copy(sources: dict[Path, Path]) -> None:
    """Copies each source to its path. Copies nothing if that would replace a different file."""
    for path, source in sources.items():
        if lexists(path) and not filecmp.cmp(path, source, shallow=False):
            raise InvalidArgumentError(f"{path} already exists; choose another folder")
    for path, source in sources.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path)
