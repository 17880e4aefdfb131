"""The cells that are not plain Python, and the app view."""

import contextlib
import sqlite3
import threading

from playwright.sync_api import expect

from tests.support.models import Models, Says

CONTROLS = {"source": "# @live\nsize = slider(0, 10, step=1, default=2)", "language": "widget"}


def test_a_connection_its_schema_and_a_query(notebook):
    tab = notebook({"a": ""})
    with contextlib.closing(sqlite3.connect(tab.path / "shop.db")) as database:
        database.executescript(
            'CREATE TABLE "odd name" (item TEXT); INSERT INTO "odd name" VALUES (\'tea\')'
        )
    panel = tab.panel("Connections")
    tab.button("Add connection").click()
    tab.submit_dialog("Save", name="shop", driver="sqlite", path="shop.db")
    panel.get_by_text("Tables").click()
    panel.locator("summary", has_text="odd name").click()
    expect(panel.get_by_text("item", exact=True)).to_be_visible()

    tab.button("Query odd name").click()
    expect(tab.page.get_by_role("textbox", name="SQL source")).to_be_focused()
    tab.keys.press("ControlOrMeta+Enter")
    expect(tab.page.get_by_role("cell", name="tea")).to_be_visible()


def test_the_app_view_has_controls_and_outputs_but_no_code(notebook, new_tab):
    cells = {
        "intro": {"source": "# Squares", "language": "markdown"},
        "controls": CONTROLS,
        "square": "print('area', size**2)",
        "notes": "# @app hide\nprint('backstage')",
    }
    author = notebook(cells)
    author.run_all()
    author.page.get_by_role("slider", name="size").fill("3")
    expect(author.outputs("square")).to_have_text("area 9")
    author.await_saved()

    reader = new_tab().open(author.path, "app")
    expect(reader.page.get_by_role("heading", name="Squares")).to_be_visible()
    expect(reader.page.get_by_role("slider", name="size")).to_have_value("3")
    reader.page.get_by_role("slider", name="size").fill("5")
    expect(reader.page.get_by_text("area 25")).to_be_visible()
    expect(author.page.get_by_role("slider", name="size")).to_have_value("5")
    assert not any(word in reader.page.inner_text("body") for word in ("print", "backstage"))


def test_a_prompts_reply_streams(new_tab, start_server, request):
    models, rest = Models(), threading.Event()
    request.addfinalizer(models.stop)
    models.script.append(Says("Owls are **wise**", hold=rest))
    server = start_server(**models.variables)
    prompt = {"source": "# @model gpt-test\nDescribe {{ bird }}", "language": "prompt"}
    tab = new_tab(server).open(server.write({"a": "bird = 'owls'", "b": prompt}))
    tab.button("Run all").click()
    expect(tab.outputs("b")).to_have_text("Owls")
    rest.set()
    tab.await_status("b", "ready")
    expect(tab.outputs("b").locator("strong")).to_have_text("wise")


def test_variants_switch_and_sweep(notebook):
    tab = notebook(
        {
            "low": "# @variant model low\nscore = 1",
            "high": "# @variant model high\nscore = 9",
            "report": "print(score)",
        }
    )
    expect(tab.cell("high")).to_have_count(0)
    tab.page.get_by_role("tab", name="high").click()
    expect(tab.cell("low")).to_have_count(0)
    tab.run_all()
    expect(tab.outputs("report")).to_have_text("9")

    tab.page.get_by_role("switch", name="Sweep").click()
    expect(tab.cell("low")).to_be_visible()
    tab.run_all()
    expect(tab.outputs("report")).to_contain_text("'low': 1")


def test_a_loop_shows_its_progress(notebook, gate):
    body = f"# @loop max_iter=5 carry=n\nn += 1\nif n == 3:\n    {gate.source}"
    tab = notebook({"seed": "n = 0", "loop": body})
    tab.button("Run all").click()
    expect(tab.cell("loop").locator(".cell-status")).to_contain_text("Pass 2 of 5")
    gate.release()
    tab.await_status("loop", "ready")


def test_cell_tests_are_written_and_run_in_place(notebook):
    tab = notebook({"a": "total = 2"})
    tab.editor("a").press("Escape")
    tab.keys.press("t")
    tests = (
        "def test_two(cell): assert cell.total == 2\ndef test_three(cell): assert cell.total == 3"
    )
    tab.page.get_by_role("textbox", name="Tests").fill(tests)
    tab.button("Run tests").click()
    expect(tab.page.locator(".tests li.passed")).to_contain_text("test_two")
    expect(tab.page.locator(".tests li.failed")).to_contain_text("assert 2 == 3")
    expect(tab.button("1 failed")).to_be_visible()
    assert (tab.path / "cells" / "a.test.py").read_text() == tests
