"""One run of gallery.toml, looked at wherever a notebook is shown, in light and dark.

Each check reads the pixels on the screen. STRATA_TEST_SCREENSHOTS names a folder to keep them in.
"""

import io
import os
import re
import subprocess
import time
import tomllib
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.browser import BROWSER, Tab
from tests.support.server import PATIENCE, cli_command, server_factory

pytestmark = [pytest.mark.libraries, pytest.mark.xdist_group("gallery")]

CELLS = tomllib.loads(Path(__file__).with_name("gallery.toml").read_text())
CHECKS = ("text", "within", "paint")
CHECKED = [name for name, cell in CELLS.items() if cell.keys() & CHECKS]
TALL = {"width": 1000, "height": 12_000}  # One screenshot then has every cell.
CRIMSON = (220, 20, 60)
SQUARE = '<svg xmlns="http://www.w3.org/2000/svg" width="40" height="40"><path d="M0 0h40v40H0z" fill="crimson"/></svg>'  # noqa: E501
LEAST_CONTRAST = 3  # WCAG's ratio, between the darkest and lightest pixels of some text.


def crop(screen, locator):
    box = locator.bounding_box() or dict.fromkeys(("x", "y", "width", "height"), 0)
    left, top = int(box["x"]), int(box["y"])
    return screen[top : top + int(box["height"]) + 1, left : left + int(box["width"]) + 1]


def painted(image):
    return int((abs(image.astype(int) - CRIMSON).max(axis=2) <= 2).sum())


def contrast(image):
    luminance = (image / 255) ** 2.2 @ (0.2126, 0.7152, 0.0722)
    return (luminance.max() + 0.05) / (luminance.min() + 0.05)


def with_text(area, text, within):
    """The visible elements with that text, in `area` and in the frames inside it."""
    found = area.locator(within).filter(has_text=text) if within else area.get_by_text(text)
    yield from found.filter(visible=True).all()
    for frame in area.locator("iframe").all():
        yield from with_text(frame.content_frame, text, within)


def fault(screen, area, cell):
    """What is wrong with what a cell has drawn, if anything."""
    if not area.count():
        return "it has no output"
    if "paint" in cell and (count := painted(crop(screen, area))) < cell["paint"]:
        return f"only {count} pixels are painted"
    if "text" not in cell:
        return None
    element = next(with_text(area, cell["text"], cell.get("within")), None)
    if element is None:
        return f"{cell['text']!r} is not shown"
    ratio = contrast(crop(screen, element))
    return None if ratio >= LEAST_CONTRAST else f"its contrast is {ratio:.1f}"


def lasting_faults(tab, name):
    """Look again at whatever is not right yet, since outputs are drawn in their own time."""
    import numpy as np
    from PIL import Image

    folder, deadline = os.environ.get("STRATA_TEST_SCREENSHOTS"), time.monotonic() + PATIENCE
    faults = dict.fromkeys(CHECKED)
    while faults and time.monotonic() < deadline:
        shot = tab.page.screenshot(path=folder and f"{folder}/{name}.png")
        screen = np.asarray(Image.open(io.BytesIO(shot)).convert("RGB"))
        areas = {each: tab.cell(each).locator(".outputs, .prose").first for each in faults}
        found = {each: fault(screen, area, CELLS[each]) for each, area in areas.items()}
        if faults := {each: problem for each, problem in found.items() if problem}:
            tab.page.wait_for_timeout(1000)
    return faults


def look(tab, view):
    assert lasting_faults(tab, f"{view}-light") == {}
    if BROWSER == "chromium":  # Firefox ESR cannot be told to prefer a theme.
        tab.page.emulate_media(color_scheme="dark")
        assert lasting_faults(tab, f"{view}-dark") == {}
    assert (tab.errors, tab.foreign) == ([], [])


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        yield start()


@pytest.fixture(scope="module")
def open_tab(browser, own_server):
    """A new tab in place of the last, which would go on drawing."""
    contexts = []

    def make():
        while contexts:
            contexts.pop().close()
        contexts.append(browser.new_context(viewport=TALL))
        return Tab(contexts[0], own_server)

    return make


@pytest.fixture(scope="module")
def ran(open_tab, own_server):
    """The tab in which the gallery was run."""
    cells = {
        name: {key: value for key, value in cell.items() if key not in CHECKS}
        for name, cell in CELLS.items()
    }
    path = own_server.write(cells, name="Gallery")
    (path / "square.svg").write_text(SQUARE)
    (path / "page.html").write_text('<body><img src="square.svg"> <span>a local page</span>')
    tab = open_tab().open(path)
    tab.button("Run all").click()
    expect(tab.cell("failure")).to_have_attribute("data-status", "error", timeout=4000 * PATIENCE)
    tab.await_saved()
    return tab


def export(ran, name):
    out = Path(os.environ.get("STRATA_TEST_SCREENSHOTS") or ran.server.root, name)
    command = [*cli_command(), "export", ran.path, "--force", "--out", out]
    done = subprocess.run(command, env=ran.server.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return out


def test_in_the_page(ran):
    assert len(CHECKED) >= 25
    look(ran, "page")


def test_in_the_app_view(ran, open_tab):
    tab = open_tab().open(ran.path, "app")
    look(tab, "app")
    assert "import " not in tab.page.locator("main").inner_text()


def test_after_a_restart(ran, open_tab):
    tab = open_tab()
    ran.server.stop()
    ran.server.start()
    look(tab.open(ran.path), "restart")


def test_in_the_exported_file(ran, open_tab):
    tab = open_tab()
    tab.page.context.route(re.compile("^https?:"), tab.refuse)
    tab.page.goto(export(ran, "gallery.html").as_uri())
    look(tab, "report")


def test_the_exported_ipynb_is_valid(ran):
    document = nbformat.read(export(ran, "gallery.ipynb"), 4)
    nbformat.validate(document)
    (state,) = document.metadata.widgets.values()
    bundles = [each.get("data", {}) for cell in document.cells for each in cell.get("outputs", ())]
    views = list(filter(None, (b.get("application/vnd.jupyter.widget-view+json") for b in bundles)))
    assert len(views) == 7
    assert all(view.model_id in state.state for view in views)
