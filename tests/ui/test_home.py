import json

import pytest
from playwright.sync_api import expect

from tests.support.packages import OFFLINE
from tests.support.server import read_toml

IPYNB = {
    "nbformat": 4,
    "nbformat_minor": 4,
    "metadata": {},
    "cells": [{"cell_type": "markdown", "metadata": {}, "source": "# From Jupyter"}],
}


def drop(tab, name, text):
    transfer = tab.page.evaluate_handle(
        """([name, text]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([text], name));
            return transfer;
        }""",
        [name, text],
    )
    tab.page.dispatch_event(".home", "drop", {"dataTransfer": transfer})


def test_create_edit_run_rename_and_delete(new_tab, start_server):
    server = start_server()
    tab = new_tab(server)
    tab.page.goto(server.url)
    tab.button("New notebook").click()
    tab.submit_dialog("Create", name="First Steps")

    tab.page.get_by_role("textbox", name="Python source").fill("6 * 7")
    tab.keys.press("Shift+Enter")
    expect(tab.page.locator(".outputs")).to_have_text("42", timeout=240_000)
    expect(tab.page.locator(".cell")).to_have_count(2)
    tab.await_saved()

    tab.page.get_by_role("link", name="All notebooks").click()
    tab.button("Actions for First Steps").click()
    tab.page.get_by_role("menuitem", name="Rename").click()
    tab.submit_dialog("Save", name="Études <b>")
    tab.button("Actions for Études <b>").click()
    path = server.storage / "first_steps"
    assert read_toml(path)["name"] == "Études <b>"

    tab.page.get_by_role("menuitem", name="Delete").click()
    tab.submit_dialog("Cancel")
    assert path.exists()
    tab.button("Actions for Études <b>").click()
    tab.page.get_by_role("menuitem", name="Delete").click()
    tab.submit_dialog("Delete")
    expect(tab.page.get_by_text("No notebooks here yet")).to_be_visible()
    assert not path.exists()


def test_a_dropped_file_is_imported_and_a_bad_one_is_explained(new_tab, start_server):
    server = start_server(**OFFLINE)
    tab = new_tab(server)
    tab.page.goto(server.url)

    drop(tab, "broken.ipynb", "not a notebook")
    expect(tab.page.get_by_role("alert")).to_be_visible()
    tab.forgive("status of 400")

    drop(tab, "old work.ipynb", json.dumps(IPYNB))
    expect(tab.page.get_by_role("heading", name="From Jupyter")).to_be_visible()


def test_a_missing_notebook_says_so(new_tab, server):
    tab = new_tab()
    tab.page.goto(f"{server.url}/#/notebook?path=nowhere")
    expect(tab.button("Reopen")).to_be_visible()
    tab.forgive("status of 404")


@pytest.mark.parametrize("page", ["docs", "docs/"])
def test_the_api_docs_work_offline(new_tab, server, page):
    tab = new_tab()
    tab.page.goto(f"{server.url}/{page}")
    expect(tab.page.get_by_text("/v1/notebooks/open", exact=True)).to_be_visible()


def test_everything_works_under_a_base_path(new_tab, start_server):
    server = start_server(STRATA_PUBLIC_BASE_PATH="/team/strata")
    server.url += "/team/strata"
    big = "from IPython.display import HTML\nHTML('<p>big</p>' + ' ' * 300_000)"
    tab = new_tab(server).open(server.write({"a": big}))
    tab.run("a")
    expect(tab.outputs("a").get_by_text("big")).to_be_visible()

    tab.page.goto(f"{server.url}/docs")
    expect(tab.page.get_by_text("/v1/notebooks/open", exact=True)).to_be_visible()
