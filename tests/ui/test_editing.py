"""Ordinary actions in the editor destroy no text."""

import json

import pytest
import tomlkit
from playwright.sync_api import expect

from tests.support.browser import Line, chromium_only
from tests.support.server import read_toml
from tests.ui.test_cells import await_sources
from tests.ui.test_home import IPYNB, drop

CELLS = {"a": "a=1", "b": "b=2", "c": "c=3"}


def kept(session, cell_id, reason):
    versions = session.get("/history", cell_id=cell_id)["versions"]
    return [version["source"] for version in versions if version["reason"] == reason]


def test_keys_for_a_removed_cell_are_not_commands(notebook):
    tab = notebook(CELLS)
    tab.type_at_end("b", "0")
    tab.await_file("b", "b=20")
    data = read_toml(tab.path)
    del data["cells"][1]
    (tab.path / "notebook.toml").write_text(tomlkit.dumps(data))
    expect(tab.cell("b")).to_have_count(0)
    tab.keys.type("\nx = jxdd")
    tab.keys.press("Tab")
    tab.keys.type("xm")
    tab.button("Restore my text").click()
    await_sources(tab, "a=1", "b=20", "c=3")
    expect(tab.cell("b")).to_be_focused()


def test_the_cursor_stays_through_moves_and_a_change_of_kind(notebook, server):
    tab = notebook(CELLS)
    session, cells = server.open(tab.path), tab.page.locator(".cm-content")
    tab.type_at_end("a", "")
    tab.keys.press("ArrowLeft")
    session.post("/cells/a/move", after_cell_id="c")
    expect(cells).to_have_text(["b=2", "c=3", "a=1"])
    tab.keys.type("7")
    tab.keys.press("ControlOrMeta+Shift+ArrowUp")
    tab.keys.type("8")
    await_sources(tab, "b=2", "a=781", "c=3")
    session.put("/cells/a/language", language="markdown")
    expect(tab.page.get_by_role("textbox", name="Markdown source")).to_be_focused()
    tab.keys.type("x")
    await_sources(tab, "b=2", "a=78x1", "c=3")


def test_typing_goes_on_in_a_cell_that_is_scrolled_away(notebook):
    tab = notebook({f"c{n}": f"x{n} = {n}" for n in range(80)})
    tab.type_at_end("c0", "; ")
    tab.cell("c79").scroll_into_view_if_needed()
    expect(tab.editor("c1")).to_have_count(0)
    tab.keys.type("xdd")
    tab.await_file("c0", "x0 = 0; xdd")


def test_a_cell_becomes_a_variant_is_renamed_and_duplicated(notebook):
    first = "# @variant model low\nx = 1"
    tab = notebook({"a": first, "b": ""})
    tab.type_at_end("b", "# @variant model to")
    expect(tab.cell("a")).to_have_count(0)
    tab.keys.type("p\nx = 2")
    tab.await_file("b", "# @variant model top\nx = 2")
    expect(tab.page.get_by_role("tab")).to_have_text(["low", "top"])
    tab.button("Cell actions", tab.cell("b")).click()
    tab.page.get_by_role("menuitem", name="Duplicate").click()
    expect(tab.page.get_by_role("tab")).to_have_text(["low", "top", "top_copy"])
    assert tab.file("a").read_text() == first


def test_undo_and_restore_give_back_the_same_cells(notebook):
    tab = notebook(CELLS | {"b": {"source": "b=2", "timeout": 9, "file": "named.py"}})
    before = read_toml(tab.path)["cells"]
    tab.editor("a").press("Escape")
    tab.keys.type("dddd")
    await_sources(tab, "c=3")
    tab.keys.type("zz")
    await_sources(tab, "a=1", "b=2", "c=3")
    tab.keys.press("Shift+M")
    await_sources(tab, "a=1\n\nb=2", "c=3")
    tab.keys.type("zjx")
    await_sources(tab, "a=1", "c=3")
    panel = tab.panel("History")
    panel.get_by_role("tab", name="Deleted cells").click()
    panel.get_by_text("b=2").click()
    tab.submit_dialog("Restore")
    await_sources(tab, "a=1", "b=2", "c=3")
    assert (
        read_toml(tab.path)["cells"]
        == [each | {"language": "python"} for each in before[:2]] + before[2:]
    )

    tab.editor("a").press("Escape")
    tab.keys.press("ControlOrMeta+Shift+ArrowDown")
    tab.keys.type("bz")
    await_sources(tab, "a=1", "b=2", "", "c=3")


@chromium_only("composing text needs the DevTools protocol")
def test_composed_input_is_saved_and_its_keys_are_not_commands(notebook):
    tab = notebook(CELLS)
    browser = tab.page.context.new_cdp_session(tab.page)
    tab.type_at_end("a", " # ")
    for partial, final in (("にほ", "日本"), ("^", "ê")):
        ends = {"selectionStart": len(partial), "selectionEnd": len(partial)}
        browser.send("Input.imeSetComposition", {"text": partial, **ends})
        tab.await_true(lambda p=partial: tab.file("a").read_text().endswith(p), "an autosave")
        escape = {"type": "rawKeyDown", "key": "Escape", "windowsVirtualKeyCode": 229}
        browser.send("Input.dispatchKeyEvent", escape)
        browser.send("Input.insertText", {"text": final})
    tab.keys.type("x")
    await_sources(tab, "a=1 # 日本êx", "b=2", "c=3")


def test_the_loser_of_a_conflict_is_in_the_history(new_tab, server):
    tab = new_tab()
    line = Line(tab.page)
    tab.open(server.write(CELLS))
    line.hold()
    for cell_id, choice in (("a", "Keep mine"), ("b", "Use theirs")):
        tab.type_at_end(cell_id, "0")
        tab.file(cell_id).write_text("theirs")
        tab.button(choice).click()
        expect(tab.page.locator(".conflict")).to_have_count(0)
    session = server.open(tab.path)
    assert [kept(session, cell_id, "conflict") for cell_id in "ab"] == [["theirs"], ["b=20"]]


FILL_STORAGE = """() => {
  for (let size = 2 ** 23; size >= 1; size /= 2) {
    try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
  }
}"""


@pytest.mark.parametrize("storage", ["free", "full"])
def test_typing_in_a_running_cell_is_not_left_without_a_word(notebook, server, gate, storage):
    tab = notebook({"a": gate.source})
    if storage == "full":
        tab.page.evaluate(FILL_STORAGE)
    session = server.open(tab.path)
    tab.run("a", "running")
    tab.type_at_end("a", "x = 1")
    tab.page.get_by_role("link", name="All notebooks").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("not saved yet")
    tab.await_true(lambda: kept(session, "a", "unsaved") == [f"{gate.source}x = 1"], "a copy")
    with tab.page.expect_event("dialog") as asked:
        tab.page.close(run_before_unload=True)
    asked.value.dismiss()
    tab.button("Go back").click()
    gate.release()
    tab.await_file("a", f"{gate.source}x = 1")


def test_two_tabs_each_add_a_variable(notebook, new_tab):
    first = notebook(CELLS)
    tabs = {"A_TOKEN": first, "REGION": new_tab().open(first.path)}
    for tab in tabs.values():
        tab.button("Add variable", tab.panel("Env and secrets")).click()
    for name, tab in tabs.items():
        tab.submit_dialog("Save", name=name, value="some value")
    for tab in tabs.values():
        expect(tab.page.locator(".entry-name")).to_have_count(2)


def test_old_results_go_with_an_emptied_cell_and_a_fixed_file(notebook):
    tab = notebook({"a": "print('old')", "b": "1 / 0"})
    tab.run_all()
    expect(tab.outputs("b")).to_contain_text("ZeroDivisionError")
    tab.editor("a").press("ControlOrMeta+a")
    tab.keys.press("Backspace")
    expect(tab.outputs("a")).to_have_count(0)
    tab.file("b").write_text("1 / 2")
    expect(tab.outputs("b")).to_have_count(0)


def test_a_new_notebook_has_the_keyboard_and_a_second_import_gets_a_name(notebook, server):
    tab = notebook({"a": ""})
    expect(tab.editor("a")).to_be_focused()
    server.write({}).rename(server.storage / "twice")
    tab.page.get_by_role("link", name="All notebooks").click()
    expect(tab.page.locator(".notebooks time").first).not_to_have_attribute(
        "datetime", "2020-01-02T03:04:05Z"
    )
    drop(tab, "twice.ipynb", json.dumps(IPYNB))
    tab.submit_dialog("Save")
    expect(tab.page.get_by_role("heading", name="twice 2")).to_be_visible()
    tab.forgive("status of 409")


def test_escape_straight_after_typing_leaves_the_editor(notebook):
    tab = notebook({"a": "a = 1"})
    tab.type_at_end("a", " # note")
    tab.keys.press("Escape")
    tab.keys.press("b")
    expect(tab.page.locator(".cell")).to_have_count(2)
    tab.await_file("a", "a = 1 # note")
