"""A browser and a server."""

import contextlib

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import Tab, launch
from tests.support.server import PATIENCE, server_factory


# Not for the whole session: Playwright keeps an event loop running, which async tests cannot share.
@pytest.fixture(scope="module")
def browser(build):
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        yield start(STRATA_NOTEBOOK_MAX_SESSIONS=4, STRATA_NOTEBOOK_CELL_LOCK_SECONDS=0)


@pytest.fixture
def new_tab(browser, server, start_server):
    """Each tab is a browser profile of its own, and must end with a clean console.

    Depending on `start_server` closes the tabs before any server that they use.
    """
    tabs = []
    with contextlib.ExitStack() as stack:

        def make(server=server, **options):
            options.setdefault("viewport", {"width": 1280, "height": 900})
            context = stack.enter_context(browser.new_context(**options))
            context.set_default_timeout(PATIENCE * 1000)
            tabs.append(Tab(context, server))
            return tabs[-1]

        yield make
    assert [(tab.errors, tab.foreign) for tab in tabs] == [([], [])] * len(tabs)


@pytest.fixture
def notebook(new_tab, server):
    """Write a notebook with these cells, and open it in a tab."""
    return lambda cells, **config: new_tab().open(server.write(cells, **config))
