from playwright.sync_api import expect

from tests.support.browser import chromium_only
from tests.support.server import read_toml


def sources(tab):
    """What is on disk, in order."""
    cells = sorted(read_toml(tab.path)["cells"], key=lambda cell: cell["order"])
    return [(tab.path / "cells" / cell["file"]).read_text() for cell in cells]


def await_sources(tab, *expected):
    expect(tab.page.locator(".cell")).to_have_count(len(expected))
    tab.await_true(lambda: sources(tab) == list(expected), f"the cells to be {expected}")


def test_a_cascade_is_named_and_staleness_links_to_its_cause(notebook):
    tab = notebook({"a": "rate = 2", "b": "total = rate * 10", "c": "print(total)"})
    tab.button("Run cell", tab.cell("c")).click()
    prompt = tab.page.get_by_role("alertdialog")
    expect(prompt.get_by_role("listitem")).to_have_text(["rate", "total"])
    tab.button("Run 3 cells").click()
    expect(tab.outputs("c")).to_have_text("20")

    tab.replace("a", "rate = 3")
    tab.await_status("b", "stale")
    tab.cell("b").get_by_role("button", name="“rate”").click()
    expect(tab.cell("a")).to_be_focused()
    tab.button("Run 3 stale").click()
    expect(tab.outputs("c")).to_have_text("30")

    # The earlier results come back from the cache with the earlier source.
    tab.replace("a", "rate = 2")
    expect(tab.outputs("c")).to_have_text("20")
    tab.run_all()
    expect(tab.cell("c").locator(".cell-status")).to_have_text("cached")


def test_a_cell_far_below_an_edit_links_to_it(notebook):
    cells = {"load": "# @name Load\nraw = 2", "clean": "rows = raw" + "\n" * 80 + "pass"}
    tab = notebook(cells | {"fit": "model = rows", "show": "print(model)"})
    tab.run_all()
    expect(tab.outputs("show")).to_have_text("2")
    tab.replace("load", "# @name Load\nraw = 3")
    link = tab.cell("show").get_by_role("button", name="Cell Load was edited.")
    expect(link).to_contain_text("Through cell “rows” and cell “model”, that may change model")
    link.scroll_into_view_if_needed()
    expect(tab.cell("load")).not_to_be_in_viewport()
    link.click()
    expect(tab.cell("load")).to_be_in_viewport()


def test_runs_queue_in_order_and_a_failure_drops_the_rest(notebook, gate):
    tab = notebook({"a": gate.source, "b": "1 / 0", "c": "print('never')", "d": ""})
    tab.editor("a").click()
    for _ in "abc":
        tab.keys.press("Shift+Enter")
    expect(tab.cell("c").locator(".cell-status")).to_have_text("queued")
    gate.release()
    expect(tab.outputs("b")).to_contain_text("ZeroDivisionError")
    tab.await_saved()
    expect(tab.cell("c").locator(".cell-status")).to_have_text("not run")


def test_jupyters_keys_add_move_delete_and_undo(notebook):
    tab = notebook({"a": "first = 1", "b": "second = 2"})
    tab.editor("a").click()
    for key in ("Escape", "b", "m", "Enter"):
        tab.keys.press(key)
    expect(tab.page.get_by_role("textbox", name="Markdown source")).to_be_focused()
    tab.keys.type("# Euler: $e^x_1$ costs $5")
    tab.keys.press("Shift+Enter")
    heading = tab.page.get_by_role("heading", name="Euler")
    expect(heading.locator(".katex")).to_have_count(1)
    expect(heading).to_contain_text("costs $5")
    prose = "# Euler: $e^x_1$ costs $5"

    expect(tab.cell("b")).to_be_focused()
    tab.keys.press("ControlOrMeta+Shift+ArrowUp")
    await_sources(tab, "first = 1", "second = 2", prose)
    tab.keys.type("dd")
    await_sources(tab, "first = 1", prose)
    tab.keys.press("z")
    await_sources(tab, "first = 1", "second = 2", prose)

    tab.keys.press("k")
    tab.keys.press("Shift+M")
    await_sources(tab, "first = 1\n\nsecond = 2", prose)
    for key in ("Enter", "ControlOrMeta+End", "Home", "ControlOrMeta+Shift+Minus"):
        tab.keys.press(key)
    await_sources(tab, "first = 1", "second = 2", prose)


def test_keys_pressed_before_a_new_cell_arrives_reach_it(notebook):
    tab = notebook({"a": "first = 1"})
    requests = []
    tab.page.route("**/cells", lambda request: requests.append(request))
    tab.editor("a").press("Escape")
    tab.keys.type("b\nadd = 2")
    tab.await_true(lambda: requests, "the request for a cell")[0].continue_()
    await_sources(tab, "first = 1", "add = 2")


@chromium_only("WebDriver BiDi cannot drop what it drags")
def test_dragging_moves_a_cell(notebook):
    tab = notebook({"a": "first = 1", "b": "second = 2"})
    tab.cell("b").locator(".grip").drag_to(tab.cell("a"), target_position={"x": 99, "y": 5})
    await_sources(tab, "second = 2", "first = 1")


def test_the_palette_finds_commands_and_text(notebook):
    tab = notebook({"a": "x = 1", "b": "y = 2\nneedle = 3"})
    for words in ("run all cells", "NEEDLE"):
        tab.keys.press("ControlOrMeta+k")
        expect(tab.page.get_by_role("combobox")).to_be_focused()
        tab.keys.type(words)
        tab.keys.press("Enter")
        tab.await_status("b", "ready")
    expect(tab.editor("b")).to_be_focused()
    tab.keys.type("0")
    tab.await_file("b", "y = 2\nneedle = 30")


def test_completion_and_signatures_come_from_the_kernel(notebook):
    made = "class Oven:\n    def preheat(self, degrees=180): ...\noven = Oven()"
    tab = notebook({"a": made, "b": "'🥖'; "})
    tab.run("a")
    tab.await_saved()
    tab.type_at_end("b", "oven.pre")
    expect(tab.page.get_by_role("option", name="preheat")).to_be_visible()
    tab.keys.press("Tab")
    tab.keys.type("(")
    expect(tab.page.locator(".signature")).to_contain_text("degrees=180")
    tab.await_file("b", "'🥖'; oven.preheat()")


def test_a_traceback_links_to_the_line(notebook):
    tab = notebook({"a": "def f():\n    return 1 / 0\n\nx = 1", "b": "f()"})
    tab.run_all()
    tab.button("cells/a.py:2", tab.cell("b")).click()
    expect(tab.editor("a")).to_be_focused()
    tab.keys.type(".5")
    tab.await_file("a", "def f():\n    return 1 / 0.5\n\nx = 1")


def test_diagnostics_follow_the_typing(notebook):
    tab = notebook({"a": "x = 1"})
    tab.replace("a", "# @timeout soon\n# @name Loader\nx = = 1")
    expect(tab.cell("a").locator(".cell-name")).to_have_text("Loader")
    expect(tab.button("Line 1")).to_be_visible()
    expect(tab.button("Line 3")).to_be_visible()
    tab.replace("a", "x = 1")
    expect(tab.cell("a").locator(".notice")).to_have_count(0)


def test_input_is_answered_in_place(notebook):
    tab = notebook({"a": "print('Hello', input('Who? '))"})
    tab.run("a", "running")
    tab.page.reload()
    tab.page.get_by_label("Who?").fill("Ada")
    tab.keys.press("Enter")
    expect(tab.outputs("a")).to_contain_text("Hello Ada")


def test_an_endless_print_loop_leaves_stop_working(notebook):
    tab = notebook({"a": "import itertools\nfor n in itertools.count():\n    print(n)", "b": "1"})
    tab.run("a", "running")
    expect(tab.outputs("a")).to_contain_text("earlier lines not shown")
    tab.button("Stop").click()
    tab.await_status("a", "idle")
    assert len(tab.outputs("a").inner_text()) < 100_000
    tab.run("b")


def test_a_long_notebook_has_editors_only_near_the_screen(notebook):
    tab = notebook({f"c{n}": f"x{n} = {n}" for n in range(500)})
    expect(tab.page.locator(".cell")).to_have_count(500)
    tab.type_at_end("c0", " + 1")
    tab.cell("c499").scroll_into_view_if_needed()
    tab.type_at_end("c499", " + 2")
    expect(tab.editor("c0")).to_have_count(0)
    assert tab.page.locator(".cm-editor").count() < 60

    # An editor that comes back still has its undo history.
    tab.await_file("c0", "x0 = 0 + 1")
    tab.cell("c0").scroll_into_view_if_needed()
    tab.editor("c0").press("ControlOrMeta+z")
    tab.await_true(lambda: tab.file("c0").read_text() != "x0 = 0 + 1", "the undo to be saved")
    tab.await_file("c499", "x499 = 499 + 2")


def test_a_narrow_screen_needs_no_sideways_scrolling(new_tab, server):
    tab = new_tab(viewport={"width": 360, "height": 700}, color_scheme="dark")
    tab.open(server.write({"a": f"print('{'long ' * 60}' + 'x' * 300)"}, name="A long name " * 9))
    tab.run_all()
    tab.panel("Graph")
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(tab.button("Notebook actions")).to_be_in_viewport()
