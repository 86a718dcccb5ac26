import re
import sys

TIMES = "\N{MULTIPLICATION SIGN}"
_NUMBER = re.compile(rf"(-?[\d.e+-]+[{TIMES}%]?)?")


def markdown(headings, lines, *, padded=False):
    """A table in the documentation's form, with its columns of numbers on the right."""
    columns = []
    for heading, *cells in zip(headings, *lines, strict=True):
        width = max(map(len, [heading, *cells])) if padded else 0
        if all(map(_NUMBER.fullmatch, cells)):
            align, rule = str.rjust, "---:".rjust(width, "-")
        else:
            align, rule = str.ljust, "---".rjust(width, "-")
        columns.append([align(text, width) for text in (heading, rule, *cells)])
    rows = ["| " + " | ".join(row) + " |\n" for row in zip(*columns, strict=True)]
    return "".join(rows)


def print_table(headings, lines):
    print("\n" + markdown(headings, lines, padded=sys.stdout.isatty()))


def figure(value):
    return "" if value is None else f"{value:.{0 if value >= 100 else 1}f}"


def milliseconds(seconds):
    return f"{1000 * seconds:.{2 if seconds < 0.1 else 0}f}"


def ratio(value):
    return (
        "" if value is None else f"{value:.{0 if value >= 20 else 1 if value >= 2 else 2}f}{TIMES}"
    )
