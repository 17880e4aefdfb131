"""A prompt cell in the browser, with a loopback model."""

import threading

import pytest
from playwright.sync_api import expect

from tests.support.models import Models, Says


@pytest.fixture
def models():
    server = Models()
    yield server
    server.stop()


def test_a_reply_streams_in_and_one_that_is_cut_off_is_an_error(models, start_server, new_tab):
    server = start_server(**models.variables)
    hold = threading.Event()
    models.script = [Says("Tea is **hot**.", hold=hold), Says("Tea is", "length")]
    cells = {"ask": {"source": "Tell me of tea.", "language": "prompt"}}
    tab = new_tab(server).open(server.write(cells))
    tab.button("Run all").click()
    expect(tab.outputs("ask")).to_have_text("Tea", timeout=60_000)
    hold.set()
    tab.await_status("ask", "ready")
    expect(tab.outputs("ask").locator("strong")).to_have_text("hot")

    tab.type_at_end("ask", " At length.")
    tab.run("ask", "error")
    expect(tab.outputs("ask")).to_contain_text("The reply was cut off")
