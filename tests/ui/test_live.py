"""Other editors, other people and an unreliable server never cost a keystroke."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import Line
from tests.support.server import PROXY_TOKEN, READ, proxy_headers

UNREACHABLE = "ERR_CONNECTION|ERR_EMPTY_RESPONSE|WebSocket connection|status of 404"


@pytest.fixture
def slow(new_tab, server):
    """A tab on `x = 1`, and the line that its frames travel on."""
    tab = new_tab()
    line = Line(tab.page)
    return tab.open(server.write({"a": "x = 1", "b": "y = 2"})), line


def join(new_tab, server, path, name):
    tab = new_tab(server).open(path)
    tab.button("Notebook actions").click()
    tab.page.get_by_role("menuitem", name="Set your name").click()
    tab.submit_dialog("Save", name=name)
    return tab


def test_an_edit_on_disk_appears_without_moving_the_cursor(notebook):
    tab = notebook({"a": "first = 1\nsecond = 2\nthird = 3"})
    tab.type_at_end("a", "")
    tab.keys.press("ArrowUp")
    tab.keys.press("End")
    tab.file("a").write_text("# new\nfirst = 100\nsecond = 2\nthird = 300")
    expect(tab.editor("a")).to_contain_text("third = 300")
    tab.keys.type("22")
    tab.await_file("a", "# new\nfirst = 100\nsecond = 222\nthird = 300")
    expect(tab.page.locator(".conflict")).to_have_count(0)


def test_a_broken_manifest_and_a_new_file_are_reported(notebook):
    tab = notebook({"a": "x = 1"})
    manifest = tab.path / "notebook.toml"
    good = manifest.read_text()
    manifest.write_text("name = [\n" + good)
    expect(tab.page.get_by_role("alert")).to_contain_text("notebook.toml:")
    expect(tab.editor("a")).to_have_text("x = 1")
    manifest.write_text(good)
    expect(tab.page.get_by_role("alert")).to_have_count(0)

    (tab.path / "cells" / "extra.py").write_text("adopted = True")
    tab.button("Add as a cell").click()
    expect(tab.page.locator(".cm-content")).to_have_text(["x = 1", "adopted = True"])
    expect(tab.button("Add as a cell")).to_have_count(0)


@pytest.mark.parametrize(
    ("choice", "cells"),
    [
        ("Keep mine", ["x = 1 + 1", "y = 2"]),
        ("Use theirs", ["x = 'disk'", "y = 2"]),
        ("Keep both", ["x = 'disk'", "x = 1 + 1", "y = 2"]),
    ],
)
def test_a_conflict_shows_both_versions(slow, choice, cells):
    tab, line = slow
    line.hold()
    tab.type_at_end("a", " + 1")
    tab.file("a").write_text("x = 'disk'")
    expect(tab.page.locator(".conflict pre")).to_have_text(["x = 'disk'", "x = 1 + 1"])
    line.release()

    tab.button(choice).click()
    expect(tab.page.locator(".cm-content")).to_have_text(cells)
    tab.await_file("a", cells[0])
    tab.await_saved()
    if choice == "Use theirs":
        tab.button("Undo").click()
        tab.await_file("a", "x = 1 + 1")


def test_typing_survives_a_lost_connection_a_reload_and_its_cells_deletion(slow, server):
    tab, line = slow
    line.hold()
    tab.type_at_end("a", " + 1")
    tab.keys.press("ControlOrMeta+s")
    line.cut()
    tab.await_file("a", "x = 1 + 1")

    line.hold()
    tab.type_at_end("a", " + 2")
    tab.page.on("dialog", lambda dialog: dialog.accept())
    tab.page.reload()
    line.cut()
    tab.await_file("a", "x = 1 + 1 + 2")
    tab.await_saved()

    line.hold()
    tab.type_at_end("b", " + 3")
    server.open(tab.path).request("DELETE", "/cells/b")
    expect(tab.cell("b")).to_have_count(0)
    line.cut()
    tab.button("Restore my text").click()
    expect(tab.page.locator(".cm-content").last).to_have_text("y = 2 + 3")


def test_typing_in_a_running_cell_is_saved_when_it_ends(notebook, gate):
    tab = notebook({"a": gate.source})
    tab.run("a", "running")
    tab.type_at_end("a", "x = 1")
    gate.release()
    tab.await_file("a", f"{gate.source}x = 1")


def test_two_people_see_each_other_and_take_turns(new_tab, start_server):
    server = start_server(STRATA_NOTEBOOK_CELL_LOCK_SECONDS=600)
    path = server.write({"a": "x = 1"})
    ada, bob = (join(new_tab, server, path, name) for name in ("Ada", "Bob"))

    ada.type_at_end("a", "; x")
    expect(bob.editor("a")).to_have_text("x = 1; x")
    expect(bob.cell("a").locator(".person")).to_have_text("Ada")
    expect(ada.button("Go to Bob")).to_be_visible()

    bob.type_at_end("a", " + 41")
    expect(bob.cell("a")).to_contain_text("Ada is editing this cell")
    assert bob.file("a").read_text() == "x = 1; x"
    bob.button("Take over").click()
    expect(ada.editor("a")).to_have_text("x = 1; x + 41")
    bob.run("a")
    expect(ada.outputs("a")).to_have_text("42")


def test_behind_a_proxy_a_reader_joins_the_authors_app_view(new_tab, start_server):
    server = start_server(
        STRATA_DEPLOYMENT_MODE="service",
        STRATA_AUTH_MODE="trusted_proxy",
        STRATA_PROXY_TOKEN=PROXY_TOKEN,
    )
    author = new_tab(server, extra_http_headers=proxy_headers("ada"))
    author.open(server.write({"a": {"source": "# Draft", "language": "markdown"}}))
    author.button("Notebook actions").click()
    with author.page.expect_popup() as app_view:
        author.page.get_by_role("menuitem", name="Open the app view").click()

    reader = new_tab(server, extra_http_headers=proxy_headers("bob", scopes=[READ]))
    reader.page.goto(app_view.value.url)
    author.page.get_by_role("heading", name="Draft").dblclick()
    author.replace("a", "# Final")
    expect(reader.page.get_by_role("heading", name="Final")).to_be_visible()


@pytest.mark.parametrize("killed", [False, True])
def test_a_restart_keeps_results_and_unsent_typing(new_tab, start_server, killed):
    server = start_server()
    tab = new_tab(server).open(server.write({"a": "print('kept')", "b": "y = 2"}))
    tab.run("a")
    if killed:
        server.process.kill()
    server.stop()
    expect(tab.page.get_by_text("Reconnecting")).to_be_visible()
    tab.type_at_end("b", "; y * 2")
    tab.keys.press("ControlOrMeta+Enter")

    server.start(server.port)
    expect(tab.outputs("b")).to_have_text("4")
    expect(tab.outputs("a")).to_have_text("kept")
    tab.await_status("a", "ready")
    tab.forgive(UNREACHABLE)


def test_a_closed_session_is_reopened_with_the_typing_since(notebook, server):
    tab = notebook({"a": "x = 1"})
    server.open(tab.path).close()
    expect(tab.button("Reopen")).to_be_visible()
    tab.type_at_end("a", "0")
    tab.button("Reopen").click()
    tab.await_file("a", "x = 10")
