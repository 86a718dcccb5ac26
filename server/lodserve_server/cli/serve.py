import dataclasses
import logging
from typing import Any

import click
from click.core import ParameterSource

from lodserve_kernels import isa
from lodserve_proto.errors import LodserveError
from lodserve_server.logs import logging_to_stderr
from lodserve_server.settings import Settings, defaults_for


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
    settings = Settings(**values)
    with logging_to_stderr(settings.log_format, settings.log_level):
        try:
            _run(settings)
        except Exception as error:
            if settings.log_format == "text":
                raise
            cause = None if isinstance(error, LodserveError) else error
            logging.getLogger(__name__).error("%s", error, exc_info=cause)
            raise SystemExit(1) from None


def _run(settings: Settings) -> None:
    isa.current()  # First, for a clear error where the kernels are missing.
    from lodserve_server.machine.core_plan import plan_cores
    from lodserve_server.machine.sensors import memory_limit
    from lodserve_server.process import run_server

    source = click.get_current_context().get_parameter_source
    fitting = defaults_for(memory_limit(), len(plan_cores(settings.cores).cores))
    unset = {name: fitting[name] for name in fitting if source(name) is ParameterSource.DEFAULT}
    run_server(dataclasses.replace(settings, **unset))
