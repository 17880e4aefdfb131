"""The prompt that asks before a replay repeats a side effect."""

import pytest
from playwright.sync_api import expect

CELLS = {
    "g": "open('log.txt', 'a').write('x')\ngen = (i * i for i in range(10))",
    "k": "k = 2",
    "r": "print([next(gen) for _ in range(k)])",
}


@pytest.fixture
def tab(notebook):
    tab = notebook(CELLS)
    tab.run_all()
    expect(tab.outputs("r")).to_have_text("[0, 1]")
    return tab


def times_run(tab):
    return len((tab.path / "log.txt").read_text())


def test_the_prompt_names_the_side_effect_and_typing_does_not_accept_it(tab):
    tab.editor("r").click()
    tab.keys.press("ControlOrMeta+Shift+Enter")
    prompt = tab.page.get_by_role("alertdialog")
    expect(prompt).to_contain_text("print([next(gen) for _ in… needs 1 other cell")
    expect(prompt).to_contain_text("gen has already run, and it writes files.")
    expect(tab.button("Run it alone")).to_have_count(0)
    for key in ("Shift+Enter", "ControlOrMeta+Enter", "Enter", "Space"):
        tab.keys.press(key)
    tab.editor("r").click()
    tab.keys.press("ControlOrMeta+Enter")
    tab.button("Cancel", prompt).click()
    tab.await_saved()
    assert times_run(tab) == 1


def test_run_stale_asks_for_the_consent_that_it_lacks(tab):
    tab.replace("k", "k = 3")
    tab.button("Run 2 stale").click()
    repeat = tab.button("Repeat and run 2 cells")
    expect(repeat).to_be_visible()
    assert times_run(tab) == 1
    repeat.click()
    expect(tab.outputs("r")).to_have_text("[0, 1, 4]")
    assert times_run(tab) == 2


def test_a_refused_run_is_reported_and_its_cell_keeps_its_output(tab):
    tab.editor("r").click()
    tab.keys.press("ControlOrMeta+k")
    tab.keys.type("Run alone")
    tab.keys.press("Enter")
    expect(tab.page.get_by_text("Not run. It needs a value")).to_be_visible()
    tab.await_status("r", "ready")
    expect(tab.outputs("r")).to_have_text("[0, 1]")


def test_a_second_shortcut_accepts_an_ordinary_cascade(notebook):
    tab = notebook({"a": "x = 1", "b": "print(x)"})
    tab.editor("b").click()
    tab.keys.press("ControlOrMeta+Enter")
    expect(tab.page.get_by_role("alertdialog")).to_be_visible()
    tab.keys.press("ControlOrMeta+Enter")
    expect(tab.outputs("b")).to_have_text("1")
