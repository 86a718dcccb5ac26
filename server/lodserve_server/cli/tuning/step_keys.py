"""Changes the keys of a step in the text of a pipeline.toml, and nothing else in it."""

import json
import re
import tomllib
import uuid
from collections.abc import Mapping
from typing import Any

import tomlkit

from lodserve_proto.errors import InvalidArgumentError

Keys = dict[str, Any]

# What each key that `tune` sets means when it is absent. `runtime` depends on the model's file.
NEUTRAL: Keys = {"precision": "float32", "providers": [], "shapes": {}, "outputs": []}
TUNED_KEYS = ("model", "runtime", *NEUTRAL)

_PART = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_PAIR = rf"(?P<dotted>(?:{_PART}[ \t]*\.[ \t]*)*){_PART}[ \t]*=[ \t]*"


def model_steps(text: str) -> dict[str, Keys]:
    """The keys among TUNED_KEYS that each model step gives."""
    steps = tomllib.loads(text)["steps"]
    return {
        name: {key: step[key] for key in TUNED_KEYS if key in step}
        for name, step in steps.items()
        if "model" in step and "op" not in step
    }


def with_keys(text: str, step: str, keys: Mapping[str, Any], spelled_as: str = "") -> str:
    """Sets `keys`, and removes those whose value is None. New keys follow the key `model`.

    If `spelled_as` is a text whose step has these values, they are written as they are there.
    """
    expected = tomllib.loads(text)
    table = expected["steps"][step]
    for key, value in reversed(list(keys.items())):
        if value == table.get(key):
            continue
        if value is None:
            text = _removed(text, step, key)
            del table[key]
        else:
            written = _spelling(spelled_as, step, key) if spelled_as else _written(value)
            text = (_replaced if key in table else _added)(text, step, key, written)
            table[key] = value
    try:
        found = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        found = {}
    # The order of the steps matters, and comparing as text lets a nan equal itself.
    if _canonical(found) != _canonical(expected) or list(found["steps"]) != list(expected["steps"]):
        raise InvalidArgumentError(
            f"cannot edit the step {step}; write it as a table of its own, [steps.{step}], "
            "with each key on one line"
        )
    return text


def _canonical(document: Keys) -> str:
    return json.dumps(document, sort_keys=True, default=str)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{tomlkit.key(k).as_string()} = {_written(v)}" for k, v in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    return str(tomlkit.item(value).as_string())


def _around(text: str, step: str, key: str) -> tuple[str, str]:
    """The text before and after a key's value.

    tomlkit only finds the place: it would add a key below the comment that heads the next table.
    """
    document: Any = tomlkit.parse(text)
    mark = uuid.uuid4().hex
    document["steps"][step][key] = mark
    before, after = re.split(f"[\"']+{mark}[\"']+", tomlkit.dumps(document))
    return before, after


def _spelling(text: str, step: str, key: str) -> str:
    before, after = _around(text, step, key)
    return text[len(before) : len(text) - len(after)]


def _replaced(text: str, step: str, key: str, value: str) -> str:
    return value.join(_around(text, step, key))


def _pair_start(before: str) -> re.Match[str]:
    start = re.search(rf"(?:(?P<inline>[{{,])|^|(?<=\n))(?P<indent>[ \t]*){_PAIR}\Z", before)
    assert start
    return start


def _added(text: str, step: str, key: str, value: str) -> str:
    before, after = _around(text, step, "model")
    start = _pair_start(before)
    pair = f"{start['dotted']}{key} = {value}"
    if start["inline"]:
        end, pair = 0, f", {pair}"
    else:
        end = len(re.split(r"\r?\n", after, maxsplit=1)[0])
        newline = "\r\n" if "\r\n" in text else "\n"
        pair = f"{newline}{start['indent']}{pair}"
    at = len(text) - len(after) + end
    return text[:at] + pair + text[at:]


def _removed(text: str, step: str, key: str) -> str:
    before, after = _around(text, step, key)
    start = _pair_start(before)
    before = before[: start.start()]
    if start["inline"] == "{":
        return before + "{" + after.lstrip().removeprefix(",")
    if start["inline"]:
        return before + after
    if after.lstrip(" \t").startswith("#"):  # The user's comment stays.
        return before + start["indent"] + after.lstrip(" \t")
    return before.removesuffix("\n").removesuffix("\r") + after.lstrip(" \t")
