"""Attribute values: a bool, an int, a float, a string, or a list of one of them."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

Scalar: TypeAlias = bool | int | float | str
Attribute: TypeAlias = Scalar | list[Any]

_INT64 = range(-(2**63), 2**63)
_BOOLS = {"true": True, "false": False, "1": True, "0": False}
_PARSERS: dict[str, Callable[[str], Scalar]] = {
    "bool": lambda text: _BOOLS[text.strip().lower()],
    "int": int,
    "float": float,
}


def as_attributes(attrs: Mapping[str, Any] | None) -> dict[str, Attribute]:
    """A caller's attributes as plain Python values. None leaves an attribute out."""
    if attrs is None:
        return {}
    if type(attrs) is not dict and not isinstance(attrs, Mapping):
        raise InvalidArgumentError(f"attrs must map names to values, not be {shown(attrs)}")
    return {
        name: value if _is_plain(value) else _as_attribute(name, value)
        for name, value in attrs.items()
        if value is not None
    }


def parse_attribute(name: str, type_name: str, text: str) -> Attribute:
    """Reads text as a declared type, such as "float" or "int list"."""
    kind = type_name.removesuffix(" list")
    parse = _PARSERS.get(kind, str)
    try:
        if kind == type_name:
            return parse(text)
        if kind == "string" and re.match(r'\s*\[\s*"', text):
            strings: list[Any] = json.loads(text)
            return strings
        bare = re.sub(r"^\[(.*)\]$|^\((.*)\)$", r"\1\2", text.strip(), flags=re.DOTALL).strip()
        return [parse(item.strip()) for item in bare.removesuffix(",").split(",")] if bare else []
    except (ValueError, KeyError, RecursionError):
        hint = "" if kind == type_name else ", with commas between items"
        raise InvalidArgumentError(
            f"attribute {name} = {shown(text)}, but must be of type {type_name}{hint}"
        ) from None


def _is_plain(value: Any) -> bool:
    """Whether `value` has one of the usual types, which need no conversion."""
    kind = type(value)
    if kind is int:
        return value in _INT64
    if kind is list:
        return all(type(item) is int and item in _INT64 for item in value)
    return kind is float or kind is bool or kind is str


def _as_attribute(name: str, value: object) -> Attribute:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        return _as_scalar(name, value)
    items = [_as_scalar(name, item) for item in value]
    types = set(map(type, items))
    if types == {int, float}:
        return [float(item) for item in items]
    if len(types) > 1:
        raise InvalidArgumentError(f"attribute {name} mixes types in one list: {shown(value)}")
    return items


def _as_scalar(name: str, value: object) -> Scalar:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, int | np.integer):
        if int(value) not in _INT64:
            raise InvalidArgumentError(f"attribute {name} holds an int that is wider than 64 bits")
        return int(value)
    if isinstance(value, str):
        return str(value)
    raise InvalidArgumentError(
        f"attribute {name} holds {shown(value)}, "
        "but must be a bool, an int, a float, a string, or a flat list of one of them"
    )
