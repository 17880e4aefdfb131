from playwright.sync_api import expect

from tests.support.server import eventually, read_toml


def test_a_kernel_is_listed_and_chosen(notebook):
    tab = notebook({"a": "print(6 * 7)"})
    runtime = tab.panel("Runtime")
    expect(runtime.locator(".entry", has_text="python3")).to_contain_text("traced")
    runtime.get_by_label("Default kernel").select_option("python3")
    eventually(lambda: read_toml(tab.path).get("kernel") == "python3", "the choice to be saved")
    tab.run("a")
    expect(tab.cell("a")).to_contain_text("42")
