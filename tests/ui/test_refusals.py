"""Controls and dialogs say what they refuse. An install can be cancelled, and a list refreshed."""

import contextlib
import socket
import sqlite3

from playwright.sync_api import expect

from tests.support.packages import write_project


def test_dialogs_and_controls_refuse_what_cannot_work(notebook):
    tab = notebook(
        {"w": {"source": "size = number(default=2, min=0, max=9)", "language": "widget"}}
    )
    tab.forgive("400")
    size = tab.page.get_by_role("spinbutton", name="size")
    size.fill("50")
    size.press("Enter")
    expect(tab.page.get_by_text("size is unchanged")).to_be_visible()
    expect(size).to_have_value("2")

    for panel, opener, fields, message in [
        ("Mounts", "Add mount", {"name": "data", "uri": "ftp://127.0.0.1/a"}, "s3://"),
        (None, "Add mount", {"name": "class", "uri": "data"}, "keyword"),
        ("Runtime", "Add worker", {"name": "far", "url": "ftp://127.0.0.1"}, "https://"),
        ("Connections", "Add connection", {"name": "shop", "path": " "}, "needs a path"),
    ]:
        if panel:
            tab.panel(panel)
        tab.button(opener).click()
        expect(tab.submit_dialog("Save", **fields).get_by_role("alert")).to_contain_text(message)
        tab.keys.press("Escape")

    with contextlib.closing(sqlite3.connect(tab.path / "shop.db")) as database:
        database.execute("CREATE TABLE early (n)")
        tab.button("Add connection").click()
        tab.submit_dialog("Save", name="shop", path="shop.db")
        tab.page.get_by_text("Tables", exact=True).click()
        expect(tab.page.locator(".schema summary code")).to_have_text(["early"])
        database.execute("CREATE TABLE late (n)")
    tab.button("Refresh").click()
    expect(tab.page.locator(".schema summary code")).to_have_text(["early", "late"])


def test_a_hung_install_is_cancelled_and_an_import_shows_its_versions(new_tab, server):
    path = write_project(server.write({"a": "1"}))
    tab = new_tab().open(path)
    before, packages = (path / "pyproject.toml").read_text(), tab.panel("Packages")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        wheel = f"http://127.0.0.1:{silent.getsockname()[1]}/slow-1.0-py3-none-any.whl"
        packages.get_by_label("Add a package").fill(f"slow @ {wheel}")
        tab.keys.press("Enter")
        packages.get_by_role("button", name="Cancel add").click()
        expect(packages.locator(".job[open]")).to_contain_text("cancelled")
    assert (path / "pyproject.toml").read_text() == before

    tab.button("Import", packages).click()
    dialog = tab.submit_dialog("Preview", text="seaborn>=0.13")
    expect(dialog).to_contain_text("Adds seaborn>=0.13.")
