import dataclasses
import logging
from typing import Any

import click

from lodserve_kernels import isa
from lodserve_server.settings import Settings


def _option(setting: dataclasses.Field[Any]) -> click.Option:
    return click.Option(
        [f"--{setting.name.replace('_', '-')}"],
        default=setting.default,
        envvar=f"LODSERVE_{setting.name.upper()}",
        **{"show_default": True, **setting.metadata},
    )


@click.command(params=[_option(setting) for setting in dataclasses.fields(Settings)])
def serve(**values: Any) -> None:
    """Run the server.

    Every flag is also a variable: --metrics-port is LODSERVE_METRICS_PORT.
    """
    isa.current()  # First, for a clear error where the kernels are missing.
    from lodserve_server.server import run_server

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_server(Settings(**values))
