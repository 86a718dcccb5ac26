import filecmp
import mmap
import re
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

# This matches the protobuf bytes of a tensor's reference to weights in another file. Parsing the
# model properly would need the onnx package.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x01-\x7f])")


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
    from lodserve_server.runtimes.onnx_runtime import OnnxModel

    folder = folder or Path(model.stem)
    whole, path = Path(abspath(folder)), folder / FILE_NAME  # noqa: PTH100
    if lexists(path):
        raise InvalidArgumentError(f"{path} already exists; choose another folder")
    opened = OnnxModel(model)
    file = model.name if model.parent.resolve() == folder.resolve() else "model.onnx"
    texts = dict.fromkeys(starter_toml(opened, file, raw=raw, free_size=n) for n in _FREE_SIZES)
    try:
        _copy({folder / file: model} | {folder / n: model.parent / n for n in _weight_files(model)})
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


def _weight_files(model: Path) -> set[str]:
    """Returns the names of the files beside a model that hold its weights."""
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        names = {data[at.end() : at.end() + at[1][0]] for at in _EXTERNAL_DATA.finditer(data)}
    paths = (Path(name.decode(errors="replace")) for name in names)
    inside = (path for path in paths if not path.is_absolute() and ".." not in path.parts)
    return {str(path) for path in inside if (model.parent / path).is_file()}


def _copy(sources: dict[Path, Path]) -> None:
    """Copies each source to its path. Copies nothing if that would replace a different file."""
    for path, source in sources.items():
        if lexists(path) and not filecmp.cmp(path, source, shallow=False):
            raise InvalidArgumentError(f"{path} already exists; choose another folder")
    for path, source in sources.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path)
