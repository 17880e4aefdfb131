"""Tables, JSON, maths, colours, variables and a loop's passes, as the page draws them."""

import json

from playwright.sync_api import expect

PRICES = """\
import pandas as pd
prices = pd.DataFrame({"price": [99.95, 100.0, 2000.5] * 40})
prices["city"] = ["Oslo", "İzmir", "Lima"] * 40
prices.loc[0, "city"] = "long " * 200 + "end"
prices"""

# The contrast ratio of an element's text with the first background behind it, as WCAG defines it.
CONTRAST = """element => {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const light = (colour) => {
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((n) => (n / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  let behind = element;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)")
    behind = behind.parentElement ?? behind.getRootNode().host;
  const ratio = light(getComputedStyle(element).color) / light(getComputedStyle(behind).backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""  # noqa: E501


def raw(mime, content):
    return f"display({json.dumps({mime: content})}, raw=True)"


def prose(source):
    return {"source": source, "language": "markdown"}


def test_a_table_has_pandas_labels_and_digits_and_keeps_its_view(notebook):
    counts = "years = pd.Series([2021, 2021, 2022]).value_counts()\nyears"
    digits = "pd.DataFrame({'x': [1234567.89, 1234599.10, 5e-17]})"
    tab = notebook({"a": PRICES, "counts": counts, "digits": digits})
    tab.page.set_viewport_size({"width": 1280, "height": 1600})
    tab.forgive("400")
    tab.run_all()
    expect(tab.outputs("counts").get_by_role("rowheader")).to_have_text(["2021", "2022"])
    expected = ["1.234568e+06", "1.234599e+06", "5.000000e-17"]
    expect(tab.outputs("digits").get_by_role("cell")).to_have_text(expected)
    tab.button("Table options", tab.outputs("counts")).click()
    with tab.page.expect_download() as saved:
        tab.page.get_by_role("menuitem", name="Download CSV").click()
    assert saved.value.suggested_filename == "years.csv"
    assert saved.value.path().read_text().split()[1:] == ["2021,2", "2022,1"]

    table = tab.outputs("a")
    first_row = table.locator("tbody tr").first.locator("th, td")
    table.get_by_role("button", name="long long").click()
    expect(first_row.last).to_contain_text("long end")
    tab.button("Search and filter", table).click()
    tab.button("Column summaries", table).click()
    for text, row in [("İzmir", "1"), ("2000.50", "2"), ("100.00", "1")]:
        table.get_by_label("Search rows").fill(text)
        expect(first_row.first).to_have_text(row)
        expect(table).to_contain_text("40 matching rows")
    expect(table.locator(".grid-summary")).to_contain_text("100.0 to 100.0")

    table.get_by_label("Search rows").fill("")
    table.get_by_label("Comparison").select_option("gt")
    table.get_by_label("Value").fill("1,000")
    tab.button("Add filter").click()
    expect(table.get_by_role("alert")).to_contain_text("'1,000' is not one")
    expect(table.locator(".table-bar")).to_have_text("2 columns")
    expect(first_row).to_have_count(0)
    tab.button("Remove filter").click()

    tab.button("price", table).click()
    tab.button("price", table).click()
    expect(first_row).to_have_text(["2", "2000.5", "Lima"])
    tab.replace("a", "print('first')\n" + PRICES.replace("2000.5", "3000.5"))
    tab.run("a")
    expect(first_row).to_have_text(["2", "3000.5", "Lima"])


def test_json_maths_and_colours_in_the_dark(new_tab, server):
    styled = "import pandas as pd\npd.DataFrame({'n': [11, 22]}).style.highlight_max()"
    note = '<div style="background: #ffd">note</div>\n\nA <b style="color: navy">word</b>'
    cells = {
        "json": raw("application/json", {"id": 1234567890123456789, "text": "9007199254740993"}),
        "latex": raw("text/latex", r"If \(a_1\) and $ b $, then \[c_1\]"),
        "markdown": prose("\\[\nx_1 + y_1\n\\]\n\nSee \\[1\\], \\\\(z\\\\), $5 and $6. `$a$`"),
        "html": raw("text/html", r"<p>$\frac{a}{b}$ costs $5 or $6 <code>$c$</code></p>"),
        "styled": styled,
        "inked": raw("text/html", '<p style="color: #222">ink</p>'),
        "note": prose(note),
    }
    options = {"color_scheme": "dark", "viewport": {"width": 1280, "height": 1600}}
    tab = new_tab(**options).open(server.write(cells))
    tab.run_all()
    expect(tab.outputs("json")).to_contain_text("id: 1234567890123456789")
    for cell, formulas in [
        ("latex", ["a_1", "b", "c_1"]),
        ("markdown", ["x_1 + y_1", "z"]),
        ("html", [r"\frac{a}{b}"]),
    ]:
        expect(tab.cell(cell).locator(".katex annotation")).to_have_text(formulas)
    expect(tab.cell("markdown")).to_contain_text("See [1]")
    expect(tab.cell("markdown")).to_contain_text("$5 and $6. $a$")
    expect(tab.outputs("html")).to_contain_text("costs $5 or $6 $c$")
    expect(tab.outputs("html").locator(".mfrac")).to_be_visible()
    expect(tab.outputs("html").locator(".katex-mathml")).to_have_css("position", "absolute")

    texts = [tab.outputs("styled").get_by_text(n, exact=True) for n in ("11", "22")]
    texts += [tab.outputs("inked").get_by_text("ink")]
    texts += [tab.cell("note").get_by_text(word, exact=True) for word in ("note", "word")]
    assert [text.evaluate(CONTRAST) > 4.5 for text in texts] == [True] * len(texts)


def test_variables_passes_and_the_inspect_log(notebook):
    values = """\
import datetime, numpy as np, pyarrow as pa
big, day, tags = 1234567890123456789, datetime.date(2024, 1, 2), {"a"}
grid, rows, n = np.zeros((2, 3)), pa.table({"city": ["Oslo"]}), 1"""
    loop = "# @loop max_iter=9 carry=n\n# @loop_until n > 5\nn *= 2"
    tab = notebook({"a": values, "loop": loop})
    tab.run_all()
    tab.page.reload()
    tab.cell("loop").get_by_text("3 passes. Ended because n > 5 held.").click()
    expect(tab.cell("loop").locator(".passes td:nth-child(2)")).to_have_text(["2", "4", "8"])

    panel = tab.panel("Variables")
    for text in ("1234567890123456789", "2024-01-02", "{'a'}", "ndarray, 2 \u00d7 3"):
        expect(panel).to_contain_text(text)
    tab.replace("a", values.replace('{"a"}', '{"b"}'))
    tab.run("a")
    expect(panel).to_contain_text("{'b'}")
    panel.get_by_role("button", name="Browse").click()  # It is the only one.
    expect(tab.page.get_by_role("dialog").get_by_role("cell")).to_have_text("Oslo")
    tab.keys.press("Escape")

    tab.editor("loop").click()
    expression, log = tab.panel("Inspect").get_by_label("Expression"), tab.page.get_by_role("log")
    expression.fill("mine = n + 41; mine")
    expression.press("Enter")
    tab.editor("a").click()
    expect(log).to_be_empty()
    tab.editor("loop").click()
    expression.fill("mine + 1")
    expression.press("Enter")
    expect(log.locator(".console")).to_have_text(["42", "43"])
    tab.button("Clear and start afresh").click()
    expect(log).to_be_empty()


def test_load_replaces_its_cell_once_however_many_tabs_are_open(notebook, new_tab):
    below = "get_ipython().set_next_input('added = 1')"
    tab = notebook({"a": "%load helper.py", "b": below})
    other = new_tab().open(tab.path)
    (tab.path / "helper.py").write_text("print('loaded')")
    tab.button("Run cell", tab.cell("a")).click()
    tab.await_file("a", "# %load helper.py\nprint('loaded')")
    tab.run("a")
    expect(tab.outputs("a")).to_have_text("loaded")
    tab.run("b")
    expect(other.page.locator(".cell").last).to_contain_text("added = 1")
    other.await_saved()
    expect(tab.page.locator(".cell")).to_have_count(3)
