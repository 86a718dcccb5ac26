from rich import box
from rich.console import Console
from rich.table import Table


def print_table(headings, lines):
    """In Markdown, ready for the documentation."""
    table = Table(*headings, box=box.MARKDOWN)
    for column in table.columns[1:]:
        column.justify = "right"
    for line in lines:
        table.add_row(*line)
    Console(width=240, markup=False).print(table)


def figure(value):
    return "" if value is None else f"{value:.{0 if value >= 100 else 1}f}"


def ratio(value):
    return "" if value is None else f"{value:.2f}x"
