"""The editor's tools: diagnostics, hover, rename, the debugger, folding, find and vim keys."""

from playwright.sync_api import expect

from tests.ui.test_cells import await_sources


def command(tab, name):
    tab.keys.press("ControlOrMeta+k")
    tab.page.get_by_role("combobox").fill(name)
    tab.keys.press("Enter")


def scripts(tab):
    return " ".join(tab.page.evaluate("performance.getEntriesByType('resource').map(e => e.name)"))


def markdown(text):
    return {"source": text, "language": "markdown"}


def test_diagnostics_hover_definitions_rename_and_format(notebook):
    first = "s = '😀'; total = 1\ndef twice(x):\n    'Doubles it.'\n    return x*2"
    tab = notebook({"a": first, "b": "import json\nprint('😀é', totl, json, twice(1))"})
    assert not [name for name in ("codeTools", "vim", "Panel") if name in scripts(tab)]
    tab.type_at_end("b", "")
    underlined = tab.page.locator(".cm-lintRange")
    expect(underlined).to_have_text(["totl"])
    tab.editor("b").get_by_text("twice").hover()
    expect(tab.page.locator(".hover")).to_contain_text("Doubles it.")
    tab.editor("b").get_by_text("print").click(modifiers=["ControlOrMeta"])
    expect(tab.page.locator(".excerpt [aria-current]")).to_contain_text("def print(")
    tab.keys.press("Escape")

    tab.replace("b", "print('😀',total)\n'😀',total")
    expect(underlined).to_have_count(0)
    tab.keys.press("F12")
    expect(tab.editor("a")).to_be_focused()
    assert tab.page.evaluate("String(getSelection())") == "total"

    tab.type_at_end("b", "+total")  # Not saved yet when the rename is asked for.
    tab.keys.press("F2")
    tab.forgive("400")
    expect(tab.submit_dialog("Rename", name="twice")).to_contain_text("already in use")
    tab.submit_dialog("Rename", name="größe")
    await_sources(tab, first.replace("total", "größe"), "print('😀',größe)\n'😀',größe+größe")
    tab.button("Undo").click()
    await_sources(tab, first, "print('😀',total)\n'😀',total+total")
    expect(tab.editor("b")).to_contain_text("total+total")

    tab.type_at_end("b", "")
    tab.keys.press("Alt+Shift+f")
    await_sources(tab, first, 'print("😀", total)\n"😀", total + total')


def test_the_debugger_steps_evaluates_and_is_found_again_after_a_reload(notebook):
    tab = notebook(
        {"a": "def f(x):\n    y = x + 1\n    return y", "b": "n = f(1)\nprint('n is', n)"}
    )
    panel, line = tab.panel("Debugger"), tab.page.locator(".paused-line")
    tab.cell("a").locator(".breakpoints .cm-gutterElement").nth(1).click()
    tab.editor("a").click()
    tab.keys.press("ControlOrMeta+Home")
    tab.keys.type("# Moves the breakpoint.\n")
    tab.editor("b").click()
    tab.keys.press("Alt+Shift+Enter")
    expect(line).to_have_text("    y = x + 1")
    tab.keys.press("F10")
    expect(line).to_have_text("    return y")

    tab.page.reload()
    expect(line).to_have_text("    return y")
    expect(tab.page.locator(".breakpoint")).to_have_count(1)
    expect(panel.get_by_label("Call stack").locator("code")).to_have_text(["n = f(1)", "return y"])
    panel.get_by_label("Expression").fill("y = 41")
    tab.keys.press("Enter")
    expect(panel.locator("dd")).to_have_text(["1", "41"])
    tab.button("Continue").click()
    expect(panel.get_by_role("log")).to_contain_text("n is 41")
    tab.await_saved()
    tab.await_status("b", "idle")
    tab.run("b")
    expect(tab.outputs("b")).to_have_text("n is 2")

    tab.button("Debug the selected cell").click()
    expect(line).to_have_count(1)
    tab.button("Stop debugging").click()
    expect(line).to_have_count(0)
    tab.await_saved()
    tab.await_status("b", "ready")


def test_headings_fold_and_are_listed(notebook):
    tab = notebook(
        {
            "one": markdown("# One *é*\n```\n# no heading\n```"),
            "a": "# Nor this\nx = 1 / 0",
            "sub": markdown("Sub\n---"),
            "b": "y = 2",
            "two": markdown("# Two"),
            "c": "z = 3",
        }
    )
    cells, outline = tab.page.locator(".cell"), tab.panel("Outline")
    expect(outline.get_by_role("listitem")).to_have_text(["One é", "Sub", "Two"])
    tab.button("Fold section", tab.cell("sub")).click()
    expect(cells).to_have_count(5)
    tab.button("One é", outline).click()
    tab.keys.press("ArrowLeft")
    expect(cells).to_have_count(3)
    tab.keys.press("j")
    expect(tab.cell("two")).to_be_focused()
    tab.run_all()
    expect(tab.cell("one")).to_contain_text("3 folded cells · 1 error")
    tab.page.reload()
    expect(cells).to_have_count(3)
    command(tab, "y = 2")
    expect(tab.editor("b")).to_be_focused()
    expect(cells).to_have_count(6)


def test_find_and_replace(notebook):
    before = ["a = '😀'; café = 1", "Café + cafés\ncafé", "Un café"]
    tab = notebook({"a": before[0], "b": before[1], "c": markdown(before[2])})
    tab.type_at_end("a", "")
    tab.keys.press("Escape")
    tab.keys.press("f")
    panel = tab.page.get_by_role("complementary")
    find, count = panel.get_by_label("Find", exact=True), panel.locator("output")
    expect(find).to_be_focused()
    find.fill("café")
    expect(count).to_have_text("5 found")
    tab.button("Whole word").click()
    expect(count).to_have_text("4 found")
    tab.button("Match case").click()
    expect(tab.page.locator(".cm-content .match")).to_have_text(["café", "café"])
    find.press("Enter"), find.press("Enter")
    expect(count).to_have_text("2 of 3")
    expect(find).to_be_focused()
    panel.get_by_label("Replace with").fill("$1")
    tab.button("Replace").click()
    before[1] = "Café + cafés\n$1"

    tab.button("Regular expression").click()
    find.fill("(")
    expect(panel.get_by_role("alert")).to_contain_text("Not a regular expression")
    find.fill(r"[Cc]af(é\-?s?)")
    panel.get_by_label("Replace with").fill("th$1")
    tab.button("Replace all").click()
    await_sources(tab, "a = '😀'; thé = 1", "thé + thés\n$1", "Un thé")
    tab.button("Close panel").click()
    tab.keys.press("z")
    await_sources(tab, *before)


def test_vim_keys_leave_escape_and_command_mode_working(notebook):
    tab = notebook({"a": "one\ntwo", "b": "three"})
    command(tab, "vim")
    tab.page.reload()
    tab.editor("a").click()
    expect(tab.cell("a").locator(".cm-vimMode")).to_be_visible()
    tab.keys.type("ggddA2")
    tab.keys.press("Escape")
    tab.keys.type("d")
    tab.keys.press("Escape")
    expect(tab.editor("a")).to_be_focused()
    tab.keys.type("j")
    expect(tab.editor("b")).to_be_focused()
    tab.keys.type("x")
    await_sources(tab, "two2", "hree")
    tab.keys.press("Escape")
    expect(tab.cell("b")).to_be_focused()
    tab.keys.press("Enter")
    tab.keys.type(":wq\n")
    expect(tab.cell("b")).to_be_focused()
    tab.keys.type("dd")
    await_sources(tab, "two2")
    command(tab, "vim")
    tab.type_at_end("a", "dd")
    await_sources(tab, "two2dd")
