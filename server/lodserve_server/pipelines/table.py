"""A TOML table whose keys are read by type, with errors that say where."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.wording import shown, unknown_name

_Value = TypeVar("_Value")

_KIND_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string in quotes",
    list: "a list",
    dict: "a table",
}


@contextmanager
def inside(where: str) -> Iterator[None]:
    """Prefixes `where` to the message of any LodserveError that the block raises."""
    try:
        yield
    except LodserveError as error:
        error.within(where)
        raise


class Table:
    """A TOML table. For a missing key, `find` gives None, `get` a default, and `require` raises."""

    def __init__(self, values: object, keys: Collection[str] | None = None) -> None:
        if not isinstance(values, dict):
            raise InvalidArgumentError(f"it is {shown(values)}, but must be a table of keys")
        self.values: dict[str, Any] = values
        if keys is not None:
            self.allow(keys)

    def allow(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                raise InvalidArgumentError(unknown_name("key", key, keys))

    def find(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise InvalidArgumentError(f"{key} = {shown(value)}, but must be {_KIND_NAMES[kind]}")
        return value

    def require(self, key: str, kind: type[_Value]) -> _Value:
        value = self.find(key, kind)
        if value is None:
            raise InvalidArgumentError(f"the key {key} is missing")
        return value

    def get(self, key: str, default: _Value) -> _Value:
        value = self.find(key, type(default))
        return default if value is None else value

    def choice(self, key: str, *choices: str) -> str:
        """The first choice is the default."""
        value = self.get(key, choices[0])
        if value not in choices:
            listed = ", ".join(map(repr, choices))
            raise InvalidArgumentError(f"{key} = {shown(value)}, but must be one of {listed}")
        return value

    def integer(self, key: str, default: int, *, least: int) -> int:
        value = self.get(key, default)
        if value < least:
            raise InvalidArgumentError(f"{key} = {value}, but must be at least {least}")
        return value
