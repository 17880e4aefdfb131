"""Nothing that a notebook shows can script the app's origin, or draw over the app."""

import json

import pytest
from playwright.sync_api import expect

MARK = "top.localStorage.setItem('reached', 'yes')"
ACTIVE = (
    f'<p>inert</p><img src="data:," onerror="{MARK}"><svg onload="{MARK}"></svg>'
    f'<a href="javascript:{MARK}">link</a><details open ontoggle="{MARK}"></details>'
    '<svg><use href="data:image/svg+xml,%3Csvg id=%22x%22/%3E#x"/></svg>'
    '<form action="/v1/notebooks/create" method="post"><button>send</button></form>'
    '<meta http-equiv="refresh" content="0;url=/health"><base href="/elsewhere/">'
)
COVER = (
    "<style>:host, .top-bar, .cover { position: fixed !important; inset: 0; z-index: 99 }</style>"
    '<div class="cover cascade" style="position: fixed; inset: 0; z-index: 99">cover</div>'
)
PROBE = """<body><script>
const tried = (act) => Promise.resolve().then(act).then(() => "allowed", () => "refused");
Promise.all([
  tried(() => parent.document.title),
  tried(() => localStorage.length),
  tried(() => fetch("../v1/notebooks/sessions").then((reply) => reply.json())),
  tried(() => fetch("../v1/notebooks/create", {
    method: "POST", mode: "no-cors", body: JSON.stringify({parent_path: ".", name: "from frame"}),
  }).then((reply) => reply.json())),
]).then((results) => document.body.append(results.join(" ")));
</script>"""


def shown(mime, content):
    return f"display({json.dumps({mime: content})}, raw=True)"


@pytest.fixture
def tab(new_tab):
    """Without the page's Content-Security-Policy, so that the sanitiser alone is on trial."""
    return new_tab(bypass_csp=True)


def test_markup_is_made_inert(tab, server):
    script = f"<script>{MARK}</script>"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" onload="{MARK}">{script}</svg>'
    cells = {
        "prose": {
            "source": f"{ACTIVE}{script}\n\n[md](javascript:alert(1))",
            "language": "markdown",
        },
        "html": shown("text/html", ACTIVE),
        "markdown": shown("text/markdown", ACTIVE + script),
        "widget": f"import ipywidgets\nipywidgets.HTML({ACTIVE + script!r})",
        "svg": shown("image/svg+xml", svg),
        "latex": shown("text/latex", rf"$\href{{javascript:{MARK}}}{{x}}$"),
        "console": f"print({ACTIVE!r})",
    }
    tab.page.set_viewport_size({"width": 1280, "height": 2400})
    tab.open(server.write(cells)).run_all()

    expect(tab.page.get_by_text("inert", exact=True)).to_have_count(4)
    expect(tab.outputs("latex").locator(".katex")).to_be_visible()
    expect(tab.outputs("svg").get_by_role("img")).to_be_visible()
    active = "script, form, meta, base, [onerror], [onload], [ontoggle], [href^=javascript]"
    expect(tab.page.locator("main").locator(f"{active}, use[href]")).to_have_count(0)
    assert tab.page.evaluate("localStorage.getItem('reached')") is None


def test_styles_stay_inside_their_output(tab, server):
    cells = {"html": shown("text/html", COVER), "prose": {"source": COVER, "language": "markdown"}}
    tab.open(server.write(cells)).run_all()
    expect(tab.outputs("html").locator(".cover")).to_be_attached()
    assert tab.page.locator(".top-bar").bounding_box()["height"] < 60
    tab.button("Notebook actions").click()  # Fails if anything lies over it.
    expect(tab.page.get_by_role("menu")).to_be_visible()


def test_scripts_run_without_an_origin(notebook, server):
    tab = notebook({"a": shown("text/html", PROBE)})
    tab.run("a")
    frame = tab.cell("a").frame_locator("iframe")
    expect(frame.locator("body")).to_have_text("refused refused refused refused")
    assert not (server.storage / "from_frame").exists()
    tab.forgive("CORS policy|Same Origin Policy|Failed to load resource")


def test_the_frame_page_runs_nothing_outside_a_sandbox(tab, server):
    tab.page.goto(f"{server.url}/assets/frame.html")
    reached = tab.page.evaluate(
        """(content) => new Promise((resolve) => {
            addEventListener("message", () => setTimeout(() => resolve(localStorage.reached)));
            postMessage({renderer: "html", content}, "*");
        })""",
        f"<script>{MARK}</script>",
    )
    assert reached is None
