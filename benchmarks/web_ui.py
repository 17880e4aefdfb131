"""Time the web UI on a long notebook and under an endless print loop.

Run `python -m benchmarks.web_ui` in a checkout with a built UI and `chromium` on PATH.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from tests.support.browser import QUIET, Tab
from tests.support.server import Server

CELLS = 500
REPEATS = 3
TYPED = "  # the quick brown fox jumps over the lazy dog"

# Each clock is read in the page, just after a paint, so Playwright's own delays do not count.
CLOCKS = """
const afterPaint = (act) => requestAnimationFrame(() => setTimeout(act));
window.keys = [];
addEventListener("keydown", ({timeStamp}) => {
  afterPaint(() => keys.push(performance.now() - timeStamp));
}, true);
window.until = (selector) => new Promise((resolve) => {
  const finish = () => resolve(performance.now());
  const look = () => afterPaint(document.querySelector(selector) ? finish : look);
  look();
});
window.usable = until(".cm-content");
addEventListener("click", ({timeStamp}) => (window.clicked = timeStamp), true);
"""


def report(what: str, times: list[float]) -> None:
    print(f"{what}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")


def page_clock(tab: Tab) -> Callable[[], float]:
    """Milliseconds of CPU that the page's main thread has used. Other programs affect it little."""
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def read() -> float:
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "TaskDuration") * 1000

    return read


def long_notebook(new_tab: Callable[[], Tab], server: Server) -> None:
    cells = {f"c{n}": f"x{n} = x{n - 1} + 1\nprint(x{n})" for n in range(1, CELLS)}
    path = server.write({"c0": "x0 = 0"} | cells)
    tab = new_tab().open(path)
    started = time.perf_counter()
    tab.run_all()
    print(f"Run all {CELLS} cells: {time.perf_counter() - started:.1f} s")
    tab.page.close()

    loads, work = [], []
    for _ in range(REPEATS):
        server.open(path).close()
        tab = new_tab()
        cpu = page_clock(tab)
        loads.append(tab.open(path).page.evaluate("usable"))
        work.append(cpu())
        tab.page.close()
    report("From the address to an editor, with a new session and no browser cache", loads)
    report("The page's CPU for that", work)

    tab = new_tab().open(path)
    tab.type_at_end("c0", "")
    cpu = page_clock(tab)
    before = cpu()
    for word in f"1{TYPED}".split(" "):
        tab.keys.type(f"{word} ", delay=60)
        tab.page.wait_for_timeout(320)  # Long enough to save, so that the answer meets typing.
    keys = tab.page.evaluate("keys")
    report("From a key to its paint, in the cell that all others depend on", keys)
    print(f"The page's CPU for each key, saves included: {(cpu() - before) / len(keys):.0f} ms")
    tab.page.close()


def endless_loop(new_tab: Callable[[], Tab], server: Server) -> None:
    tab = new_tab().open(server.write({"a": "while True:\n    print('again')"}))
    stops = []
    for _ in range(REPEATS):
        tab.run("a", "running")
        tab.page.wait_for_timeout(3000)
        tab.button("Stop").click()
        stops.append(tab.page.evaluate("until('.cell[data-status=idle]').then(t => t - clicked)"))
        tab.await_saved()
    report("From Stop to stopped, after 3 s of endless printing", stops)


def measure(browser: Browser, server: Server) -> None:
    def new_tab() -> Tab:
        context = browser.new_context(viewport={"width": 1280, "height": 900})
        context.add_init_script(CLOCKS)
        return Tab(context, server)

    long_notebook(new_tab, server)
    endless_loop(new_tab, server)


def main() -> None:
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        server = Server(Path(root)).start()
        try:
            chromium = shutil.which("chromium")
            measure(playwright.chromium.launch(executable_path=chromium, args=QUIET), server)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
