"""Reads the label files that come with models: lines, JSON and YAML."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.pipelines.text_files import read_text

# Where Hugging Face, YOLO, PaddleDetection and PaddleOCR keep the labels among other settings.
_PLACES = ("id2label", "names", "label_list", "PostProcess", "character_dict")
_NUMBER = "[0-9]{1,6}"
# A range, such as "0 - 2 years" or "3 to 9", is a name and not a number with a name.
_NUMBERED_LINE = re.compile(
    rf'"?({_NUMBER})(?:"|\.0(?=[,;\t]))?'
    r"(\s*[:,;=|]\s*|[.)]\s+|\s+-\s+(?!\d)|\s+(?!\s|(?:-|to)\s+\d))(.+)"
)


@dataclass
class LabelFile:
    """A file has at least one reading. It has both if only the class count can tell them apart."""

    listed: list[str] = field(default_factory=list)  # From class 0.
    numbered: dict[int, str] = field(default_factory=dict)
    # Set if the numbers may well be part of the names, as in "10 downing street".
    may_be_names: bool = False
    # Why the file is ambiguous. `listed` then holds its lines, which is how format 1 reads it.
    problem: str = ""


def read_label_file(path: Path, numbered: bool | None = None) -> LabelFile:
    """`numbered` says whether lines start with their class numbers. None lets the lines decide."""
    text, name, suffix = read_text(path), path.name, path.suffix.lower()
    if suffix == ".json":
        file = _from_document(_parse_json(text, name), name)
    elif suffix in (".yaml", ".yml"):
        file = _from_yaml(text, name)
    elif numbered is None and (literal := _parse_literal(text)):
        file = _from_document(literal, name)
    else:
        file = _from_lines(text, name, numbered)
    if not file.listed and not file.numbered:
        raise InvalidArgumentError(f"{name} holds no labels")
    return file


def in_order(numbered: dict[int, str]) -> list[str]:
    """A class that the numbers skip is named by its number."""
    return [numbered.get(number, str(number)) for number in range(max(numbered) + 1)]


def _from_lines(text: str, name: str, numbered: bool | None) -> LabelFile:
    lines = _split(text)
    if numbered is False:
        return LabelFile(_without_blanks(lines, name))
    # A spreadsheet saves an empty row as its separators alone.
    filled = [(at, line) for at, line in enumerate(lines, 1) if line.strip(",;")]
    matches = {at: _NUMBERED_LINE.fullmatch(line) for at, line in filled}
    found = [match for match in matches.values() if match]
    names = {int(match[1]): _unquoted(match[3], match[2].strip()) for match in found}
    if not numbered and not _may_be_numbering(names, len(matches)):
        return LabelFile(_without_blanks(lines, name))
    may_be_names = all(match[2] == " " for match in found)
    if problem := _numbering_problem(matches, name):
        if numbered or "" in lines:
            raise InvalidArgumentError(problem)
        if 0 not in names and may_be_names:
            return LabelFile(lines)
        return LabelFile(lines, problem=f"{problem}; correct it, or set numbered = false")
    if numbered or 0 in names or "" in lines:
        return LabelFile(numbered=names)
    return LabelFile(lines, names, may_be_names)


def _split(text: str) -> list[str]:
    # str.splitlines would also split at characters that an editor shows within a line.
    lines = text.split("\n")
    # In a dictionary of characters, a space is an entry like any other.
    sizes = [len(line.strip()) for line in lines if line.strip()]
    is_dictionary = 2 * sizes.count(1) > len(sizes)
    lines = [line if is_dictionary and len(line) == 1 else line.strip() for line in lines]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _without_blanks(lines: list[str], name: str) -> list[str]:
    if "" in lines:
        raise InvalidArgumentError(
            f"line {lines.index('') + 1} of {name} is blank, and may or may not stand for a "
            "class; delete it, give it a name, or list the labels in a .json file"
        )
    return lines


def _may_be_numbering(names: dict[int, str], lines: int) -> bool:
    if 2 * len(names) <= lines:
        return False
    # A name that most lines share is a unit, as in "30 km/h" or "2 stars".
    if max(Counter(names.values()).values()) > max(len(names) // 2, 1):
        return False
    return 0 in names or not all(label.isdecimal() for label in names.values())


def _numbering_problem(matches: dict[int, re.Match[str] | None], name: str) -> str:
    seen: dict[int, int] = {}
    for at, match in matches.items():
        if match is None:
            return f"{name} has numbered lines, but line {at} is not a number and a name"
        if (first := seen.setdefault(int(match[1]), at)) != at:
            return f"lines {first} and {at} of {name} both name class {int(match[1])}"
    return ""


def _unquoted(label: str, separator: str) -> str:
    if separator in (",", ";"):
        label = label.rstrip(separator) or label
    if quoted := re.fullmatch(r"""(["']).*\1""", label.removesuffix(",")):
        return next(csv.reader([quoted[0]], quotechar=quoted[1]))[0]
    return label


def _parse_literal(text: str) -> object:
    """A map or a list of names as Python prints it. ImageNet's labels often come so, in a .txt."""
    if not re.match(r"""\s*(\{|\[\s*["'])""", text):
        return None
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _parse_json(text: str, name: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, name))
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not valid JSON: {error}") from None


def _from_yaml(text: str, name: str) -> LabelFile:
    try:
        document = _parse_yaml(text, name)
        file = _from_document(document, name)
        count = len(file.listed or file.numbered)
        if isinstance(document, dict) and document.get("nc", str(count)) != str(count):
            raise InvalidArgumentError(
                f"{name} has nc = {shown(document['nc'])}, but {count} names"
            )
    except InvalidArgumentError as error:
        if "" in (lines := _split(text)):
            raise
        return LabelFile(lines, problem=str(error))
    return file


def _parse_yaml(text: str, name: str) -> object:
    try:
        import yaml
    except ImportError:
        raise InvalidArgumentError(
            f"reading {name} needs PyYAML: pip install 'lodserve[models]'"
        ) from None

    # BaseLoader leaves every scalar a string, so that the labels no, on and 007 stay as written.
    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            mapping = super().construct_mapping(node, deep)
            _unique(((key.value, None) for key, _ in node.value), name)
            return mapping

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InvalidArgumentError(f"{name} is not valid YAML: {line}{error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not valid YAML: {shown(str(error))}") from None


def _unique(pairs: Iterable[tuple[Any, Any]], name: str) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InvalidArgumentError(f"{name} has two entries for {shown(key)}")
        mapping[key] = value
    return mapping


def _from_document(document: object, name: str) -> LabelFile:
    for place in _PLACES:
        if isinstance(document, dict) and isinstance(document.get(place), dict | list):
            document = document[place]
    if isinstance(document, list):
        return LabelFile([_label(label, at, name) for at, label in enumerate(document)])
    if isinstance(document, dict):
        pairs = list(document.items())
        if all(type(value) is int for _, value in pairs):
            pairs = [(number, label) for label, number in pairs]
        odd = [key for key, _ in pairs if not re.fullmatch(_NUMBER, str(key).strip())]
        if not odd:
            labels = ((int(key), _label(label, key, name)) for key, label in pairs)
            return LabelFile(numbered=_unique(labels, name))
        if len(odd) < len(pairs):
            raise InvalidArgumentError(f"{name} has {shown(odd[0])} in place of a class number")
    raise InvalidArgumentError(
        f"{name} must hold a list of names or a map from class numbers to names, "
        "alone or under the key names or id2label"
    )


def _label(label: object, number: object, name: str) -> str:
    match label:
        case str():
            return label
        case [str(synset), str(text)] if re.fullmatch(r"n\d{8}", synset):  # Keras's class index.
            return text
    raise InvalidArgumentError(f"label {number} of {name} is {shown(label)}, but must be a string")
