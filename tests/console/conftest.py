"""A real server with small pipelines, and pages of headless Chromium that must log no error."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.console import DESKTOP, write_pipelines
from support.server import PATIENCE_SECONDS, Server

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
    # A page under this name is on loopback, but the browser does not trust it as it does localhost.
    "--host-resolver-rules=MAP box.lan 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def browser():
    name = os.environ.get("LODSERVE_TEST_CHROMIUM", "chromium")
    program = shutil.which(name)
    assert program, f"{name} is missing: install Chromium"
    expect.set_options(timeout=1000 * PATIENCE_SECONDS / 3)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    return write_pipelines(tmp_path_factory.mktemp("pipelines"))


@pytest.fixture(scope="session")
def server(pipelines):
    with Server("--http-port", 0, "--pipelines", pipelines) as running:
        yield running
        assert running.stop() == 0, running.output()


@pytest.fixture
def visit(browser, server):
    """Opens a page. `refusals` are the statuses that it may get, which Chromium always logs."""
    contexts, errors = [], []

    def visit(view="", *, url=server.http_url, viewport=DESKTOP, refusals=(), **options):
        def note(message):
            is_expected = any(f"status of {status}" in message.text for status in refusals)
            if message.type == "error" and not is_expected:
                errors.append(message.text)

        contexts.append(browser.new_context(viewport=viewport, **options))
        page = contexts[-1].new_page()
        page.on("console", note)
        page.on("pageerror", errors.append)
        # Playwright intercepts file dialogs only some time after the first listener is added.
        page.on("filechooser", lambda chooser: None)
        page.goto(f"{url}/#{view}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert errors == []
