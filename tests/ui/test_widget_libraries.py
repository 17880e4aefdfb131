"""Other packages' widgets and plots, with their code from the environment and no network."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.libraries

COUNTER = '''\
import anywidget, traitlets
class Counter(anywidget.AnyWidget):
    _esm = """export default { render({ model, el }) {
        const button = el.appendChild(document.createElement("button"));
        const show = () => (button.textContent = `count ${model.get("count")}`);
        button.onclick = () => model.send("add");
        model.on("change:count", show);
        show();
    } }"""
    count = traitlets.Int(0).tag(sync=True)
counter = Counter()
counter.on_msg(lambda widget, *_: setattr(widget, "count", widget.count + 1))
counter'''

MAP = """\
from ipyleaflet import Map, Marker
chart = Map(center=(0, 0), zoom=3, layers=[Marker(location=(0, 0))])
chart.observe(lambda change: print("zoom", int(change.new)), "zoom")
chart"""

# The number of pixels of a canvas that are pure red.
RED = """canvas => {
    if (!canvas.width) return 0;
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((v, i) => i % 4 == 0 && v > 240 && data[i + 1] < 20 && data[i + 3]).length;
}"""


@pytest.fixture
def tall_tab(new_tab):
    return new_tab(viewport={"width": 1280, "height": 2600})


def await_red(tab, cell_id, check=lambda pixels: pixels > 200):
    canvases = tab.frame(cell_id).locator("canvas")
    tab.await_true(lambda: check(sum(each.evaluate(RED) for each in canvases.all())), "red pixels")


def restart(tab):
    tab.server.open(tab.path).close()
    tab.page.reload()


def test_anywidget_and_figure_widget(tall_tab, server):
    figure = "import plotly.graph_objects as go\nfigure = go.FigureWidget(go.Bar(y=[1, 2]))\nfigure"
    cells = {"counter": COUNTER, "figure": figure, "edit": "figure.add_bar(y=[3, 4, 5]);"}
    tab = tall_tab.open(server.write(cells))
    tab.run_all()
    tab.frame("counter").get_by_role("button", name="count 0").click()
    expect(tab.frame("counter").get_by_role("button")).to_have_text("count 1")
    expect(tab.frame("figure").locator(".bars .point")).to_have_count(5)
    restart(tab)
    expect(tab.outputs("figure")).to_contain_text("needs a live kernel")
    expect(tab.frame("counter").get_by_role("button")).to_have_text("count 0")
    expect(tab.frame("figure").locator(".bars .point")).to_have_count(5)


@pytest.mark.parametrize("extension", ["nbextensions", "labextensions"])
def test_ipyleaflet_from_either_kind_of_extension(tall_tab, server, extension):
    if extension == "labextensions":
        tall_tab.page.route("**/asset?name=nbextensions*", lambda route: route.fulfill(status=404))
        tall_tab.forgive("404")
    tab = tall_tab.open(server.write({"map": MAP}))
    tab.run_all()
    marker = tab.frame("map").locator(".leaflet-marker-icon")
    expect(marker).to_be_in_viewport()
    expect(marker).to_have_js_property("naturalWidth", 25)
    tab.frame("map").get_by_title("Zoom in").click()
    expect(tab.outputs("map")).to_have_text("zoom 4")


def test_ipympl(tall_tab, server):
    plot = "import matplotlib.pyplot as plt\nline, = plt.plot([1, 2], color='#f00', lw=9)"
    tab = tall_tab.open(server.write({"a": f"%matplotlib widget\n{plot}"}))
    tab.run_all()
    await_red(tab, "a")
    tab.frame("a").locator("canvas").last.hover()
    expect(tab.frame("a").locator(".jupyter-matplotlib-footer")).to_contain_text("(x, y) = ")
    restart(tab)
    expect(tab.frame("a").get_by_role("img")).to_have_js_property("naturalWidth", 640)


def test_bokeh(tall_tab, server):
    cells = {
        "setup": "from bokeh.io import output_notebook, push_notebook, show\n"
        "from bokeh.plotting import figure\noutput_notebook()",
        "plot": "p = figure(height=200)\np.scatter([1], [2], size=40, color='#f00')\nshow(p)",
        "pushed": "q = figure(height=200)\ndots = q.scatter([1], [2], size=40, color='#00f')\n"
        "handle = show(q, notebook_handle=True)\ndots.glyph.fill_color = '#f00'\n"
        "push_notebook(handle=handle)",
    }
    tab = tall_tab.open(server.write(cells))
    tab.run_all()
    expect(tab.frame("setup").locator("body")).to_contain_text("successfully loaded")
    await_red(tab, "plot")
    await_red(tab, "pushed")
    restart(tab)
    await_red(tab, "plot")


def test_holoviews_and_panel(tall_tab, server):
    cells = {
        "setup": "import holoviews as hv, panel as pn\nhv.extension('bokeh')\npn.extension()",
        "curve": "hv.Curve([1, 2]).opts(color='#f00', line_width=9)",
        "panel": "button = pn.widgets.Button(name='More')\n"
        "pn.Column(button, pn.bind(lambda n: f'clicked {n} times', button.param.clicks))",
    }
    tab = tall_tab.open(server.write(cells))
    tab.run_all()
    await_red(tab, "curve")
    for clicks in (1, 2):
        tab.frame("panel").get_by_role("button", name="More").click()
        expect(tab.frame("panel").get_by_text(f"clicked {clicks} times")).to_be_visible()

    # The second time in a kernel, they take their libraries to be on the page already.
    tab.type_at_end("setup", "\nagain = 1")
    tab.run_all()
    restart(tab)
    await_red(tab, "curve")
