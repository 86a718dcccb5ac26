"""Prints text and tables. Control characters and markup are escaped, as a server may send them."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

# A pipe gets this width, so that a script finds each row of a table on one line.
_PIPE_WIDTH = 1000


def escaped(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(escaped(line))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(headings, rows, styled=True):
        click.echo(line)


def table_lines(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, styled: bool = False
) -> list[str]:
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(escaped(str(cell))) for cell in row))
    console = Console(
        width=None if sys.stdout.isatty() else _PIPE_WIDTH, color_system="auto" if styled else None
    )
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f} µs"


@contextmanager
def progress_bar(total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function that shows how much is done, and what runs now. A pipe gets no bar.

    It draws only when called: a refreshing thread would disturb what is being timed.
    """
    from rich.progress import Progress

    hidden = not sys.stderr.isatty()
    with Progress(
        console=Console(stderr=True, quiet=hidden), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, text: bar.update(
            task, completed=done, description=escape(escaped(text)), refresh=not hidden
        )


def print_json(value: object, indent: int | None = 2) -> None:
    click.echo(json.dumps(value, indent=indent))
