"""An .ipynb or a script on the page."""

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output, new_raw_cell
from playwright.sync_api import expect

from tests.support.notebook_files import add_saved_output

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADU"
    "lEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)


def test_an_ipynb_shows_what_jupyter_saved_until_a_cell_runs(new_tab, server):
    saved = [
        new_output("stream", text="old text\n"),
        new_output("display_data", {"image/png": PIXEL}),
    ]
    pictures = {"my plot.png": {"image/png": PIXEL}}
    cells = [
        new_markdown_cell("![](attachment:my%20plot.png)", id="prose", attachments=pictures),
        new_raw_cell("# not a heading", id="raw"),
        new_code_cell("x = 1", id="code", outputs=saved),
        new_code_cell("1 / 0", id="fails"),
    ]
    nbformat.write(new_notebook(cells=cells), path := server.storage / "saved.ipynb")
    tab = new_tab().open(path)
    expect(tab.cell("prose").locator("img")).to_have_js_property("naturalWidth", 1)
    expect(tab.cell("raw").locator("pre")).to_have_text("# not a heading")
    expect(tab.outputs("code")).to_contain_text("old text")
    expect(tab.outputs("code").locator("img")).to_have_css("opacity", "0.55")

    add_saved_output(path, 2, "saved again\n")
    expect(tab.outputs("code")).to_contain_text("saved again")
    tab.run("code")
    expect(tab.outputs("code")).to_have_count(0)
    tab.run("fails", "error")
    expect(tab.button("saved.ipynb#fails:1")).to_be_visible()
    tab.await_true(lambda: "ZeroDivision" in path.read_text(), "the error to be saved")
    assert "saved again" not in path.read_text()


def test_readers_see_attachments_and_raw_cells_and_wait_for_no_skipped_cell(new_tab, server):
    pictures = {"plot.png": {"image/png": PIXEL}}
    text = "[Down](#100%)\n\n![](attachment:plot.png)\n\n# 100%"
    cells = [
        new_markdown_cell(text, id="prose", attachments=pictures),
        new_raw_cell("# not a heading", id="raw"),
        new_code_cell("1 / 0", id="skipped", metadata={"tags": ["skip-execution"]}),
        new_code_cell("print(42)", id="code"),
    ]
    nbformat.write(new_notebook(cells=cells), path := server.storage / "read.ipynb")
    tab = new_tab().open(path, "view")
    expect(tab.cell("prose").locator("img")).to_have_js_property("naturalWidth", 1)
    expect(tab.cell("raw").locator("pre")).to_have_text("# not a heading")
    tab.page.get_by_role("link", name="Down").click()

    app = new_tab().open(path, "app")
    app.button("Update").click()
    expect(app.outputs("code")).to_have_text("42")
    expect(app.page.locator(".app-offer")).to_have_count(0)


def test_a_saved_script_cannot_read_the_files_beside_its_notebook(new_tab, server):
    script = """fetch("beside.csv").then((reply) => reply.text()).catch(() => "refused")
        .then((text) => element.append(text))"""
    saved = [new_output("display_data", {"application/javascript": script})]
    cells = [new_code_cell("1", id="theirs", outputs=saved), new_code_cell("2", id="mine")]
    nbformat.write(new_notebook(cells=cells), path := server.storage / "sent.ipynb")
    (server.storage / "beside.csv").write_text("private")
    server.open(path).run("mine")
    tab = new_tab()
    tab.forgive("CORS|Cross-Origin|Failed to load")
    expect(tab.open(path).frame("theirs").get_by_text("refused", exact=True)).to_be_visible()


def test_a_script_is_listed_typed_in_and_deleted_alone(new_tab, server):
    (path := server.storage / "typed.py").write_text("# %%\nx = 1\n\n# %%\ny = 2\n")
    tab = new_tab()
    tab.page.goto(server.url)
    tab.page.get_by_role("link", name="typed.py").click()
    first = tab.page.locator(".cell").first.get_attribute("data-cell-id")
    for text in ("\n", 'z = """', "\n"):  # A script cannot hold any of these as it is.
        tab.type_at_end(first, text)
        tab.await_saved()
    tab.replace(first, "x = 5\n")
    tab.await_true(lambda: path.read_text() == "# %%\nx = 5\n\n# %%\ny = 2\n", "the save")
    tab.run(first)
    expect(tab.editor(first).locator(".cm-line")).to_have_count(2)

    tab.page.goto(server.url)
    tab.button("Actions for typed").click()
    tab.page.get_by_role("menuitem", name="Delete").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text("with its stored results and history")
    tab.submit_dialog("Delete")
    tab.await_true(lambda: not path.exists(), "the deletion")
