import dataclasses
import logging
from typing import Any

import click
from click.core import ParameterSource

from lodserve_kernels import isa
from lodserve_proto.errors import LodserveError
from lodserve_server.cli.setting_options import setting_options
from lodserve_server.logs import logging_to_stderr
from lodserve_server.machine.defaults import default_settings
from lodserve_server.machine.libraries import prepare_libraries


@click.command(params=setting_options())
def serve(**values: Any) -> None:
    """Run the server.

    Every flag is also a variable: --metrics-port is LODSERVE_METRICS_PORT.
    """
    prepare_libraries()
    with logging_to_stderr(values["log_format"], values["log_level"]):
        try:
            _run(values)
        except Exception as error:
            if values["log_format"] == "text":
                raise
            cause = None if isinstance(error, LodserveError) else error
            logging.getLogger(__name__).error("%s", error, exc_info=cause)
            raise SystemExit(1) from None


def _run(values: dict[str, Any]) -> None:
    isa.current()  # First, for a clear error where the kernels are missing.
    from lodserve_server.process.lifetime import run_server

    source = click.get_current_context().get_parameter_source
    given = {name: values[name] for name in values if source(name) is not ParameterSource.DEFAULT}
    run_server(dataclasses.replace(default_settings(values["cores"]), **given))
