"""The app view, as a colleague uses it."""

from playwright.sync_api import expect

from tests.ui.test_widgets import INTERACT

CONTROLS = {"source": "size = slider(0, 10, default=2, step=1)", "language": "widget"}


def test_outputs_follow_a_control_or_offer_to(notebook, new_tab, gate):
    cells = {
        "controls": CONTROLS,
        "area": "print('area', 36 // size)",
        "saved": "open('size.txt', 'w').write(str(size))\nprint('saved', size)",
        "backstage": "# @app hide\nopen('ran.txt', 'a').write(str(size))",
    }
    author = notebook(cells)
    author.run_all()
    tab = new_tab().open(author.path, "app")
    tab.page.get_by_role("slider", name="size").fill("4")
    expect(tab.outputs("area")).to_have_text("area 9")
    expect(tab.button("Update")).to_be_visible()
    assert (tab.path / "size.txt").read_text() == "2"  # A side effect waits to be asked for.
    tab.button("Update").click()
    expect(tab.outputs("saved")).to_have_text("saved 4")
    expect(tab.page.locator(".app-offer")).to_have_count(0)
    assert (tab.path / "ran.txt").read_text() == "2"

    tab.page.get_by_role("slider", name="size").fill("0")
    expect(tab.outputs("area").get_by_role("alert")).to_contain_text("ZeroDivisionError")
    assert not any(word in tab.page.inner_text("body") for word in ("print", "Traceback"))


def test_a_notebook_that_never_ran_asks_for_input_and_shows_no_source(new_tab, server):
    noisy = """\
import traceback, warnings
warnings.warn("careful")  # SOURCE
try:
    {}["key"]  # SOURCE
except KeyError:
    traceback.print_exc()
breakpoint()  # SOURCE
print("went on")"""
    cells = {"ask": "print('hello', input('Name? '))", "noisy": noisy}
    tab = new_tab().open(server.write(cells), "app")
    tab.button("Update").click()
    tab.page.get_by_label("Name?").fill("Ada")
    tab.keys.press("Enter")
    expect(tab.outputs("ask")).to_contain_text("hello Ada")
    expect(tab.outputs("noisy")).to_contain_text("went on")
    tab.await_status("noisy", "ready")
    text = tab.outputs("noisy").inner_text()
    assert "UserWarning: careful" in text and "KeyError: 'key'" in text
    assert not any(word in text for word in ("SOURCE", "Traceback", "print", "ipdb")), text


def test_interact_is_live_and_can_be_started_again(notebook, new_tab, server):
    author = notebook({"a": INTERACT + "\neat"})
    author.run_all()
    tab = new_tab().open(author.path, "app")
    frame = tab.frame("a")
    frame.get_by_role("combobox").select_option(label="plum")
    expect(frame.locator("pre")).to_have_text("ate plum 1.0")
    expect(author.frame("a").locator("pre")).to_have_text("ate plum 1.0")
    frame.get_by_role("combobox").select_option(label="stone")
    expect(frame.locator("pre")).to_have_text("ZeroDivisionError: division by zero")
    assert "function" not in tab.page.inner_text("body")

    server.open(tab.path).close()
    tab.button("Reopen").click()
    expect(frame.locator("pre")).to_have_text("ate fig 1.0")
    tab.button("Start it").click()
    expect(tab.button("Start it")).to_have_count(0)
    expect(tab.page.locator(".app-offer")).to_have_count(0)
    frame.get_by_role("combobox").select_option(label="plum")
    expect(frame.locator("pre")).to_have_text("ate plum 1.0")
