"""A tab beside `strata run --watch`."""

from playwright.sync_api import expect

from tests.support.editors import rename_over, watching


def test_a_tab_shows_what_the_terminal_ran(notebook, server, tmp_path):
    tab = notebook({"a": "x = 1", "b": "print('it is', x)"})
    with watching(tab.file("a").parents[1], server.env, tmp_path / "terminal"):
        expect(tab.outputs("b")).to_contain_text("it is 1")
        rename_over(tab.file("a"), "x = 2")
        expect(tab.outputs("b")).to_contain_text("it is 2")
        tab.await_status("b", "ready")
        rename_over(tab.file("b"), "x / 0")
        expect(tab.outputs("b")).to_contain_text("ZeroDivisionError")
