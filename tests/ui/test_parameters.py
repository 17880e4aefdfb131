"""The parameters form."""

from playwright.sync_api import expect

from tests.support.sales import ANNOTATED


def test_the_form_sets_values_for_every_tab_and_resets(notebook, new_tab):
    tab = notebook(ANNOTATED)
    other = new_tab().open(tab.path)
    tab.run_all()
    expect(tab.outputs("total")).to_have_text("north 3")

    tab.page.get_by_role("textbox", name="region").fill("south")
    limit = tab.page.get_by_role("textbox", name="limit")
    limit.focus()
    other.await_status("total", "stale")
    expect(other.page.get_by_role("textbox", name="region")).to_have_value("south")
    tab.await_status("load", "ready")

    tab.forgive("400")
    limit.fill("len('abc')")
    limit.press("Enter")
    expect(tab.page.get_by_text("limit takes a Python literal")).to_be_visible()
    limit.fill("3")
    limit.press("Enter")
    expect(other.outputs("total")).to_have_text("south 60")
    assert (tab.path / "cells/settings.py").read_text() == ANNOTATED["settings"]

    other.page.reload()
    expect(other.page.get_by_role("textbox", name="limit")).to_have_value("3")
    other.button("Reset to defaults").click()
    expect(limit).to_have_value("2")
    expect(tab.outputs("total")).to_have_text("north 3")
    tab.await_status("total", "ready")

    tab.replace("settings", "region, limit = 'north', 2")
    expect(other.page.get_by_role("form", name="Parameters")).to_have_count(0)


def test_an_allowed_error_shows_as_a_traceback(notebook):
    tab = notebook({"a": "# @raises-exception\n1 / 0"})
    tab.run("a")
    expect(tab.outputs("a").locator("pre")).to_contain_text("ZeroDivisionError: division by zero")
