"""Pieces of error messages. A caller's value may be huge or unprintable: it is cut and escaped."""

import difflib
import reprlib
from collections.abc import Collection

_LONGEST_TEXT = 80
_MOST_NAMES = 12

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = _LONGEST_TEXT
_brief.maxlist = _brief.maxtuple = 8


def shown(value: object) -> str:
    """A short, escaped form of a caller's value."""
    return _brief.repr(value)


def plain(name: str) -> str:
    """A caller's name for something, in quotes only if it is odd."""
    return name if len(name) <= _LONGEST_TEXT and name.isprintable() else shown(name)


def unknown_name(kind: str, name: object, known: Collection[str]) -> str:
    """Says that `name` is not among `known`, and suggests the nearest one."""
    message = f"unknown {kind} {shown(name)}"
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name)[:_LONGEST_TEXT].lower(), by_lower_case, n=1)
    if nearest:
        return f"{message}; did you mean {by_lower_case[nearest[0]]!r}?"
    if not known:
        return f"{message}; there are no {kind}s"
    more = ", ..." if len(known) > _MOST_NAMES else ""
    return f"{message}; the {kind}s are {', '.join(list(known)[:_MOST_NAMES])}{more}"


def byte_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
