"""Turns each setting's declaration into a flag of `lodserve serve`."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import click

from lodserve_server.settings import Declaration, Settings


def setting_options() -> list[click.Parameter]:
    return [_option(setting) for setting in dataclasses.fields(Settings)]


def _option(setting: dataclasses.Field[Any]) -> click.Option:
    declared: Declaration = setting.metadata["declaration"]
    return click.Option(
        [f"--{setting.name.replace('_', '-')}"],
        envvar=f"LODSERVE_{setting.name.upper()}",
        type=_type(declared),
        is_flag=declared.kind == "flag",
        metavar=None if declared.kind in ("flag", "choice") else declared.kind.upper(),
        default=setting.default,
        show_default=declared.default_in_words or True,
        help=declared.doc,
    )


def _type(declared: Declaration) -> Any:
    match declared.kind:
        case "flag":
            return bool
        case "choice":
            return click.Choice(declared.choices, case_sensitive=False)
        case "host":
            return _bare_host
        case "port":
            return click.IntRange(0, 65535)
        case "path" | "file":
            return Path
        case "dir":
            return click.Path(path_type=Path)
        case "cores" | "origins":
            return str
        case "count":
            return click.IntRange(declared.least, declared.most)
        case "size":
            return lambda value: _byte_size(str(value), declared.most or 1 << 62)
        case "seconds":
            return click.FloatRange(declared.least, declared.most, min_open=declared.positive)


def _bare_host(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


def _byte_size(text: str, most: int) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])I?)?B?", text.strip().upper())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 65536, 512KiB or 64MiB")
    size = float(match[1]) * 1024 ** " KMG".index(match[2] or " ")
    if not 1024 <= size < most + 1:
        raise click.BadParameter(f"{text!r} is not between 1KiB and {most} bytes")
    return int(size)
