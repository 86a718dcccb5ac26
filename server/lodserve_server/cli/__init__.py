"""The `lodserve` command. Each subcommand is imported on use, which keeps the server small."""

import importlib
import os
from typing import Any

import click

from lodserve_proto.errors import LodserveError

# Each command is a function of this name, in a module of the same name.
COMMANDS = [
    "serve",
    "ops",
    "call",
    "watch",
    "init",
    "check",
    "tune",
    "status",
    "health",
    "doctor",
    "bench",
]


class _LazyGroup(click.Group):
    """Imports a subcommand when it is used, and prints a LodserveError as one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # Set this before NumPy loads, or its BLAS starts a spinning thread on every CPU.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # gRPC's own log would repeat each failed handshake above the command's error.
        if cmd_name != "serve":
            os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LodserveError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lodserve", message="lodserve %(version)s")
def main() -> None:
    """A gRPC inference service for ARM edge boxes."""
