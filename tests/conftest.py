import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lodserve import Client
from lodserve_kernels import isa
from support.server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("LODSERVE_TEST_EXAMPLES", 40)),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
# A run in the background ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=isa.supported())
def every_isa(request):
    before = isa.current()
    yield isa.select(request.param)
    isa.select(before)


@pytest.fixture(scope="session")
def workloads():
    """The folder of real model outputs and photos."""
    folder = os.environ.get("LODSERVE_TEST_DATA")
    if not folder:
        pytest.skip("LODSERVE_TEST_DATA does not name a folder of workloads")
    if not Path(folder).is_dir():
        pytest.fail(f"LODSERVE_TEST_DATA is {folder}, which is not a folder")
    return Path(folder)


@pytest.fixture(scope="session")
def server():
    with Server() as running:
        yield running
        assert running.stop() == 0, running.output()
        assert "Traceback" not in running.output()


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address) as connected:
        yield connected
