"""Attribute values: a bool, an int, a float, a string, or a list of one of them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown

Scalar: TypeAlias = bool | int | float | str
Attribute: TypeAlias = Scalar | list[Any]

_INT64 = range(-(2**63), 2**63)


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


def _is_plain(value: Any) -> bool:
    """Whether it is one of the usual values, which need no conversion."""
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
