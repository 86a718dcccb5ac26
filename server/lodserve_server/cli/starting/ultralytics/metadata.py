"""Finds and reads what Ultralytics records about an export."""

import ast
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.pipelines.text_files import read_text
from lodserve_server.runtimes.extras import import_extra
from lodserve_server.runtimes.model import Model

# ONNX holds only text, so these entries are Python literals there.
_LITERALS = ("names", "imgsz", "kpt_shape", "end2end", "args")


@dataclass(frozen=True)
class Metadata:
    task: str
    names: list[str]  # Empty if the export has none.
    size: tuple[int, int] | None
    keypoints: tuple[int, int] | None  # The points of an object, and the values of a point.
    is_end_to_end: bool
    has_nms: bool
    is_detr: bool


def read_metadata(path: Path, model: Model) -> Metadata | None:
    """None for a model that is not from Ultralytics."""
    entries = _entries(path, model)
    if not isinstance(entries, Mapping) or not (
        entries.get("author") == "Ultralytics" or {"task", "names"} <= entries.keys()
    ):
        return None
    values = {
        **entries,
        **{key: _literal(key, entries[key]) for key in _LITERALS if key in entries},
    }
    if "task" not in values:
        raise InvalidArgumentError("it names no task")
    arguments = values.get("args")
    # Older exports do not name their head, but their description names the architecture.
    architecture = values.get("head") or str(values.get("description")).partition(" model")[0]
    return Metadata(
        str(values["task"]),
        _names(values.get("names", [])),
        _pair("imgsz", values.get("imgsz")),
        _pair("kpt_shape", values.get("kpt_shape")),
        bool(values.get("end2end")),
        isinstance(arguments, dict) and bool(arguments.get("nms")),
        bool(re.search("rt-?detr", str(architecture), re.IGNORECASE)),
    )


def _entries(path: Path, model: Model) -> object:
    suffix, beside = path.suffix.lower(), path.with_name("metadata.yaml")
    if suffix == ".tflite" and zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                if "metadata.json" in archive.namelist():
                    return json.loads(archive.read("metadata.json"))
        except (zipfile.BadZipFile, ValueError) as error:
            raise InvalidArgumentError(f"its metadata.json is damaged: {error}") from None
    # An ONNX export holds its own metadata, so a file beside it describes another model.
    if suffix in (".onnx", ".ort") or not beside.is_file():
        return model.metadata
    yaml = import_extra("yaml", "models")
    try:
        return yaml.safe_load(read_text(beside))
    except yaml.YAMLError:
        raise InvalidArgumentError(f"{beside.name} is not valid YAML") from None


def _literal(key: str, value: object) -> object:
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InvalidArgumentError(f"{key} = {shown(value)} is not a Python literal") from None


def _names(names: object) -> list[str]:
    if isinstance(names, list):
        return [str(name) for name in names]
    if isinstance(names, dict):
        by_number = {str(number): str(name) for number, name in names.items()}
        numbers = [str(number) for number in range(len(names))]
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    raise InvalidArgumentError(f"names = {shown(names)}, but must name each class from 0")


def _pair(key: str, value: Any) -> tuple[int, int] | None:
    match value:
        case None:
            return None
        case int(side) if side > 0 and key == "imgsz":
            return side, side
        case [int(first), int(second)] if first > 0 and second > 0:
            return first, second
    raise InvalidArgumentError(f"{key} = {shown(value)}, but must be two sizes")
