"""An exported HTML file, opened from the disk with no network."""

import base64
import io
import json
import re
import subprocess

import pypdf
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium_only
from tests.support.server import cli_command

BREAKOUT = "</script></title><!--<script>document.title = 'reached'</script>"
BARS = {"data": [{"type": "bar", "y": [1, 3, 2]}], "layout": {"title": {"text": "Catch"}}}
POINTS = {"data": {"url": "rows.csv"}, "mark": "point", "encoding": {"x": {"field": "x"}}}
PROBE = """<body><script>
try { parent.document.title; document.body.append("open") } catch { document.body.append("shut") }
</script>"""
LARGE_PICTURE = """\
import random, PIL.Image
PIL.Image.frombytes("RGB", (700, 600), random.Random(0).randbytes(700 * 600 * 3))"""


def raw(mime, content):
    return f"display({{{mime!r}: {content!r}}}, raw=True)"


CELLS = {
    "prose": {"source": "# Sales\n\n$x^2$ ![](<a&b.svg>)", "language": "markdown"},
    "controls": {"source": "rate = slider(0, 100, default=5)", "language": "widget"},
    "printed": f"print({BREAKOUT!r}, rate)\nprint(*range(100), sep='\\n')",
    "json": raw("application/json", {BREAKOUT: 1234567890123456789}),
    "table": "import pandas as pd\npd.DataFrame({'n': range(100, 150)})",
    "picture": LARGE_PICTURE,
    "drawing": raw("text/html", '<svg width="30" height="30"><circle r="9"/></svg>'),
    "probe": raw("text/html", PROBE),
    "page": "from IPython.display import IFrame\nIFrame('site/index.html', 300, 80)",
    "widget": "import ipywidgets as w\nsize = w.IntSlider(3)\ndisplay(size)\nsize.value = 58",
    "vega": raw("application/vnd.vegalite.v6.json", POINTS),
    "plotly": raw("application/vnd.plotly.v1+json", BARS),
    "failure": "raise ValueError('no ' + 'harbour')",
}


@pytest.fixture(scope="module")
def session(server):
    path = server.write(CELLS, name=BREAKOUT)
    (path / "a&b.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="40" height="9"/>')
    (path / "rows.csv").write_text("x\n1\n2\n")
    (path / "site").mkdir()
    (path / "site" / "index.html").write_text("<body><script src='app.js'></script>")
    (path / "site" / "app.js").write_text("document.body.append('from a script, café')")
    session = server.open(path)
    socket = session.connect()
    socket.send("widget_update", cell_id="controls", values={"rate": 37})
    socket.expect("run_finished")
    for cell_id in list(CELLS)[2:]:
        session.execute(cell_id)
    return session


@pytest.fixture(scope="module")
def report(build, session, server):
    out = server.root / "report.html"
    command = [*cli_command(), "export", session.path, "--out", out]
    done = subprocess.run(command, env=server.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return out


def offline(tab, report):
    tab.page.context.route(re.compile("^https?:"), tab.refuse)
    tab.page.goto(report.as_uri())
    return tab


def frame_of(tab, cell_id):
    tab.cell(cell_id).scroll_into_view_if_needed()
    return tab.cell(cell_id).frame_locator("iframe")


def test_a_report_shows_what_the_page_showed(new_tab, report):
    tab = offline(new_tab(), report)
    expect(tab.cell("prose").locator(".katex .msupsub")).to_be_visible()
    expect(tab.cell("prose").locator("img")).to_have_js_property("naturalWidth", 40)
    expect(tab.outputs("controls").get_by_role("slider")).to_have_value("37")
    expect(tab.outputs("printed")).to_contain_text(f"{BREAKOUT} 37")
    expect(tab.outputs("json")).to_contain_text(f"{BREAKOUT}: 1234567890123456789")
    expect(tab.outputs("table")).to_contain_text("The first 20 of 50 rows")
    tab.button("Show the library's own view").click()
    expect(tab.outputs("table").get_by_role("cell", name="149")).to_be_visible()
    expect(tab.outputs("picture").locator("img")).to_have_js_property("naturalWidth", 700)
    expect(tab.outputs("drawing").locator("circle")).to_be_visible()
    expect(frame_of(tab, "probe").locator("body")).to_contain_text("shut", use_inner_text=True)
    page = frame_of(tab, "page").frame_locator("iframe")
    expect(page.locator("body")).to_have_text("from a script, café")
    expect(frame_of(tab, "widget").locator(".widget-readout")).to_have_text("58")
    expect(frame_of(tab, "vega").locator(".mark-symbol path")).to_have_count(2)
    chart = frame_of(tab, "plotly")
    expect(chart.locator(".bars .point")).to_have_count(3)
    chart.locator(".nsewdrag").hover(force=True)
    expect(chart.locator(".hovertext")).to_have_text("(1, 3)")
    expect(tab.outputs("failure")).to_contain_text("ValueError: no harbour")
    expect(tab.cell("failure").locator(".tok-keyword")).to_have_text("raise")
    assert tab.page.title() == BREAKOUT


def test_a_report_holds_each_picture_once(report, session):
    picture = session.cell("picture")["display_output"]["inline_data_url"].partition(",")[2]
    assert len(base64.b64decode(picture)) > 2**20
    assert report.read_text().count(picture) == 1


@chromium_only("Playwright cannot turn off Firefox's scripts")
def test_a_report_can_be_read_without_scripts(new_tab, report):
    text = offline(new_tab(java_script_enabled=False), report).page.locator("main").inner_text()
    shown = [f"{BREAKOUT} 37", "rate = 37", "1234567890123456789", "149", "\n58", "no harbour"]
    assert [each for each in shown if each not in text] == []
    assert "A Plotly chart is left out, as it needs scripts." in text


def test_a_report_holds_only_the_code_that_it_needs(build, server, report):
    def assets(html):
        return set(json.loads(re.search('application/json">(.*?)</script>', html)[1])["assets"])

    plain = server.open(server.write({"a": "print('$5')"}))
    plain.run("a")
    html = plain.request("GET", "/export", params={"fmt": "html"}).text
    assert len(html) < 600_000
    assert assets(report.read_text()) - assets(html) == {
        *(f"prebuilt/{name}.min.js" for name in ("plotly", "vega", "vega-lite", "vega-embed")),
        *("prebuilt/widgets.js", "report/maths.js", "report/maths.css"),
    }


@chromium_only("Playwright prints only with Chromium")
def test_pdf_prints_the_report_from_a_tab_without_an_origin(new_tab, session):
    tab = new_tab(color_scheme="dark").open(session.path)
    tab.page.context.add_init_script("window.print = () => (window.printed = true)")
    panel = tab.panel("Export")
    panel.get_by_role("switch", name="Leave the code out of documents").check()
    with tab.page.context.expect_page() as opened:
        panel.get_by_role("link", name="PDF").click()
    printing = opened.value
    printing.wait_for_function("window.printed")
    assert printing.evaluate("window.origin") == "null"

    sheets = pypdf.PdfReader(io.BytesIO(printing.pdf())).pages
    words = " ".join(sheet.extract_text() for sheet in sheets).split()
    assert {str(number) for number in range(100)} <= set(words)  # The screen scrolls these.
    assert {"Sales", "Catch", "shut", "harbour"} <= set(words)
    assert not {"raise", "import"} & set(words)
