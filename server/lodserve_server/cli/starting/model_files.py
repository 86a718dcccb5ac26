"""Finds the model that a path stands for, and copies files into a pipeline's folder."""

import filecmp
import shutil
from os.path import lexists
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.runtimes.registry import BUILT_IN, default_runtime
from lodserve_server.runtimes.wrong_files import is_paddle_3, models_of, why_wrong


def find_model(path: Path) -> Path:
    """`path` is a model, its weights file, or a folder with one model."""
    if path.is_dir():
        files = sorted(f for f in path.iterdir() if f.is_file() and not f.name.startswith("."))
        # Opening a file that cannot run gives the advice for it.
        models = (
            [file for file in files if _has_a_runtime(file)]
            or [file for file in files if is_paddle_3(file)]
            or [file for file in files if why_wrong(file)][:1]
        )
        if not models:
            raise InvalidArgumentError(f"{path} holds no model")
    else:
        models = [] if _has_a_runtime(path) else models_of(path)
        models = [each for each in models if _has_a_runtime(each)] or [
            each for each in models if is_paddle_3(each)
        ]
    if len(models) > 1:
        names = ", ".join(model.name for model in models)
        raise InvalidArgumentError(f"{path} may stand for {names}; give one of them")
    return models[0] if models else path


def _has_a_runtime(file: Path) -> bool:
    runtime = default_runtime(file)
    return runtime != "onnxruntime" or file.suffix.lower() in BUILT_IN[runtime].suffixes


def name_in(folder: Path, source: Path, usual: str) -> str:
    """A file that is already in the folder keeps its name."""
    return source.name if source.parent.resolve() == folder.resolve() else usual


def copy(sources: dict[Path, Path | bytes]) -> None:
    """Copies each source to its path. Copies nothing if that would replace a different file."""
    for path, source in sources.items():
        if lexists(path) and not _holds(path, source):
            raise InvalidArgumentError(f"{path} already exists; choose another folder")
    for path, source in sources.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(source, bytes):
                path.write_bytes(source)
            else:
                shutil.copyfile(source, path)


def _holds(path: Path, source: Path | bytes) -> bool:
    if isinstance(source, bytes):
        return path.read_bytes() == source
    return filecmp.cmp(path, source, shallow=False)
