"""The options of every command that talks to a server."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from lodserve import Client, LodserveError
from lodserve_server.cli.terminal import escaped

DEFAULT_ADDRESS = "localhost:8001"

_LONGEST_TIMEOUT = 1e7


def checked_seconds(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise click.BadParameter(f"{seconds} must be above 0 and at most {_LONGEST_TIMEOUT:.0f}")
    return seconds


address_option = click.option(
    "--address",
    envvar="LODSERVE_ADDRESS",
    show_envvar=True,
    metavar="HOST:PORT",
    help=f"The server, or unix:PATH; {DEFAULT_ADDRESS} unless given.",
)
timeout_option = click.option(
    "--timeout",
    default=30.0,
    show_default=True,
    metavar="SECONDS",
    callback=checked_seconds,
    help="How long to wait for an answer.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def connected(address: str | None, timeout: float) -> Iterator[Client]:
    """Any error inside becomes one line that is safe to print, whatever the server wrote."""
    try:
        with Client(address or DEFAULT_ADDRESS, timeout=timeout) as client:
            yield client
    except LodserveError as error:
        raise click.ClickException(escaped(str(error))) from error
