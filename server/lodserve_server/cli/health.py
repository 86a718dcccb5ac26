import sys

import click

from lodserve_server.cli.connection import (
    DEFAULT_ADDRESS,
    access_options,
    address_option,
    connected,
    json_option,
    timeout_option,
)
from lodserve_server.cli.terminal import print_json, print_lines


@click.command()
@address_option
@access_options
@timeout_option
@json_option
def health(address: str | None, timeout: float, as_json: bool) -> None:
    """Check that a server takes calls. Exits with 0 if it does, else with 1."""
    address = address or DEFAULT_ADDRESS
    try:
        with connected(address, timeout) as client:
            problem = None if client.health() else f"{address} is up, but not serving"
    except click.ClickException as error:
        problem = error.message
    if as_json:
        print_json({"address": address, "serving": problem is None, "error": problem})
        sys.exit(0 if problem is None else 1)
    if problem is not None:
        raise click.ClickException(problem)
    print_lines([f"{address} is serving"])
