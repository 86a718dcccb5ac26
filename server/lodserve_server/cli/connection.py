"""The options of every command that talks to a server."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from lodserve import TLS, Client, LodserveError
from lodserve_server.cli.terminal import escaped

DEFAULT_ADDRESS = "localhost:8001"

_MAX_TIMEOUT = 1e7

_Command = TypeVar("_Command", bound=Callable[..., None])

# Each row has a flag, its variable, its metavar and its help. The client's certificate and key have
# CLIENT in their variables, because LODSERVE_TLS_CERT and LODSERVE_TLS_KEY are the server's.
# A token has no flag, since anyone on the box can read a process's arguments.
_ACCESS_OPTIONS = [
    ("--tls/--no-tls", "TLS", None, "Use TLS; the other --tls options imply it."),
    ("--tls-ca", "TLS_CA", "FILE", "The authority that signed the server's certificate."),
    ("--tls-cert", "TLS_CLIENT_CERT", "FILE", "This client's certificate, for mutual TLS."),
    ("--tls-key", "TLS_CLIENT_KEY", "FILE", "Its private key."),
    ("--tls-server-name", "TLS_SERVER_NAME", "NAME", "The name in the server's certificate."),
    ("--token-file", "TOKEN_FILE", "FILE", "A file with a token; or set LODSERVE_TOKEN."),
]


def checked_seconds(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    if not 0 < seconds <= _MAX_TIMEOUT:
        raise click.BadParameter(f"{seconds} must be above 0 and at most {_MAX_TIMEOUT:.0f}")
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


def access_options(command: _Command) -> _Command:
    """Adds the TLS and token options. `connected` reads their values, so the command need not."""

    def keep(context: click.Context, option: click.Parameter, value: object) -> None:
        context.meta.setdefault(__name__, {})[option.name] = value

    for flag, variable, metavar, text in reversed(_ACCESS_OPTIONS):
        command = click.option(
            flag,
            default=None,
            envvar=f"LODSERVE_{variable}",
            show_envvar=True,
            metavar=metavar,
            help=text,
            expose_value=False,
            callback=keep,
        )(command)
    return command


def _credentials(address: str) -> dict[str, Any]:
    given = click.get_current_context().meta[__name__]
    fields = {name: given[f"tls_{name}"] for name in ("ca", "cert", "key", "server_name")}
    wants_tls = any(fields.values()) if given["tls"] is None else given["tls"]
    file = given["token_file"]
    return {
        "tls": TLS(**fields) if wants_tls and not address.startswith("unix:") else None,
        "token": Path(file) if file else os.environ.get("LODSERVE_TOKEN") or None,
    }


@contextmanager
def connected(address: str | None, timeout: float, **options: Any) -> Iterator[Client]:
    """Opens a client. A LodserveError in the block is escaped, since a server wrote its text."""
    address = address or DEFAULT_ADDRESS
    try:
        with Client(address, timeout=timeout, **_credentials(address), **options) as client:
            yield client
    except LodserveError as error:
        raise click.ClickException(escaped(str(error))) from error
