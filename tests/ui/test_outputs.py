import json

from playwright.sync_api import expect

PENGUINS = """\
import pandas as pd
birds = pd.DataFrame({"id": range(1000), "kind": ["Adelie", "Gentoo", None, "<b>King</b>"] * 250})
birds"""


def raw(bundle):
    return f"display({json.dumps(bundle)}, raw=True)\n"


def test_the_console_is_live_and_behaves_as_a_terminal(notebook, gate):
    colours = r"print('\x1b[31mred\x1b[0m 🙂'); print('10%', end='\r'); print('99%', flush=True)"
    tab = notebook({"a": f"{colours}\n{gate.source}display('shown')\nprint('end')"})
    tab.run("a", "running")
    expect(tab.outputs("a")).to_have_text("red 🙂 99%")
    assert "--ansi-red" in tab.outputs("a").get_by_text("red").get_attribute("style")

    tab.page.reload()
    expect(tab.outputs("a")).to_have_text("red 🙂 99%")
    gate.release()
    tab.await_saved()
    expect(tab.outputs("a").locator("pre")).to_have_text(["red 🙂 99%", "'shown'", "end"])


def test_rich_outputs_are_drawn_and_come_back_after_a_reload(notebook):
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="40" height="30"/>'
    tab = notebook(
        {
            "plot": "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
            "svg": raw({"image/svg+xml": svg}),
            "latex": raw({"text/latex": r"$\displaystyle \frac{a_1}{b_2}$"}),
            "json": raw({"application/json": {"answer": [42]}}),
            "update": "handle = display('old', display_id=True)\nhandle.update('new')",
            "malformed": raw({"text/latex": {"not": "text"}}),
            "huge": "'x' * 5_000_000",
        }
    )
    tab.page.set_viewport_size({"width": 1280, "height": 1600})
    tab.run_all()
    tab.page.reload()
    for picture in ("plot", "svg"):
        image = tab.outputs(picture).get_by_role("img")
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") >= 40
    expect(tab.outputs("latex").locator(".katex .mfrac")).to_be_visible()
    expect(tab.outputs("json")).to_contain_text("0: 42")
    expect(tab.outputs("update")).to_have_text("'new'")
    expect(tab.outputs("malformed")).to_contain_text("could not be drawn")
    expect(tab.outputs("huge")).to_contain_text("not shown")


def test_plotly_and_vega_lite_need_no_network(notebook):
    bars = {"data": [{"type": "bar", "y": [1, 3, 2]}], "layout": {"height": 200}}
    points = {
        "data": {"values": [{"x": 1}, {"x": 2}]},
        "mark": "point",
        "encoding": {"x": {"field": "x", "type": "quantitative"}},
    }
    tab = notebook(
        {
            "plotly": raw({"application/vnd.plotly.v1+json": bars}),
            "vega": raw({"application/vnd.vegalite.v5+json": points}),
        }
    )
    tab.run_all()
    expect(tab.cell("plotly").frame_locator("iframe").locator(".bars .point")).to_have_count(3)
    expect(tab.cell("plotly").locator("iframe")).to_have_css("height", "200px")
    expect(tab.cell("vega").frame_locator("iframe").locator(".mark-symbol path")).to_have_count(2)


def test_the_table_viewer_pages_sorts_filters_and_summarises(notebook):
    tab = notebook({"a": PENGUINS, "b": "birds.describe()"})
    tab.run_all()
    table = tab.outputs("a")
    first_row = table.locator("tbody tr").first.locator("td")
    expect(table).to_contain_text("1,000 rows, 2 columns")
    expect(table.get_by_role("cell", name="<b>King</b>").first).to_be_visible()
    expect(tab.outputs("b").get_by_role("rowheader", name="mean")).to_be_visible()

    tab.button("Last page", table).click()
    expect(first_row).to_have_text(["990", "NaN"])
    tab.button("id", table).click()
    tab.button("id", table).click()
    expect(first_row).to_have_text(["999", "<b>King</b>"])

    tab.button("Search and filter", table).click()
    table.get_by_label("Search rows").fill("Gentoo")
    table.get_by_label("Comparison").select_option("lt")
    table.get_by_label("Value").fill("100")
    tab.button("Add filter").click()
    expect(table).to_contain_text("25 matching rows")
    expect(first_row).to_have_text(["97", "Gentoo"])

    tab.button("Column summaries", table).click()
    expect(table.locator(".grid-summary")).to_contain_text("1 to 97")
    tab.button("Table options", table).click()
    with tab.page.expect_download() as saved:
        tab.page.get_by_role("menuitem", name="Download CSV").click()
    assert len(saved.value.path().read_text().splitlines()) == 26


def test_pictures_in_the_notebooks_folder_are_shown_and_run_no_script(new_tab, server):
    prose = "![](<figures/a b.svg?raw=true>)\n\n<img src='figures/a b.svg'>"
    html = raw({"text/html": "<img src='figures/a%20b.svg'>"})
    path = server.write({"prose": {"source": prose, "language": "markdown"}, "html": html})
    (path / "figures").mkdir()
    (path / "figures" / "a b.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" width="40" height="30">'
        "<script>localStorage.reached = 'yes'</script></svg>"
    )
    tab = new_tab().open(path)
    tab.run("html")
    pictures = tab.page.locator(".contained img")
    expect(pictures).to_have_count(3)
    for picture in pictures.all():
        expect(picture).to_have_js_property("naturalWidth", 40)
    tab.page.context.new_page().goto(pictures.first.get_attribute("src"))
    assert tab.page.evaluate("localStorage.reached") is None


def test_a_later_cell_updates_a_display_while_it_runs(notebook, gate):
    second = f"handle.update('half')\nhandle.update('most')\n{gate.source}\nhandle.update('done')"
    tab = notebook({"first": "handle = display('waiting', display_id=True)", "second": second})
    tab.button("Run all").click()
    expect(tab.outputs("first")).to_have_text("'most'")
    gate.release()
    tab.await_status("second", "ready")
    expect(tab.outputs("first")).to_have_text("'done'")
    tab.page.reload()
    expect(tab.outputs("first")).to_have_text("'done'")
    tab.replace("second", "pass")
    expect(tab.outputs("first")).to_have_text("'waiting'")
