"""Where the class numbers in an operator's output come from, so that classes can be counted."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias


class Chosen(NamedTuple):
    """The numbers are positions along an axis of the input `source`."""

    source: str
    axis: int
    column: int | None = None  # The only column that holds them, if the output has others.
    blank: int | None = None  # CTC's blank.
    background: int | None = None  # A class that is never given.
    others: int = 0  # The positions along the axis that are no classes.


class Copied(NamedTuple):
    """The numbers are those of the input `source`."""

    source: str
    first_column: int = 0  # The column of `source` that the output's rows start at.
    blank: int | None = None


# Takes a call's checked inputs and attributes, and gives the origin of each output that has one.
Origins: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Chosen | Copied]]


def copied(source: str = "X", output: str = "Out") -> Origins:
    return lambda _: {output: Copied(source)}
