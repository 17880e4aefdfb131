"""The web UI in a real browser, driven as a person would drive it."""

import os
import re
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.kernels import missing
from tests.support.server import PATIENCE, eventually

expect.set_options(timeout=PATIENCE * 1000)

# Chromium would otherwise call its makers as it starts.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

_FONT_ABANDONED = "^download failed .* status=2152398850"  # Firefox logs this for a reload.
BROWSER = os.environ.get("STRATA_TEST_BROWSER", "chromium")


def chromium_only(reason):
    return pytest.mark.skipif(BROWSER != "chromium", reason=reason)


def launch(playwright):
    """The system's own Chromium, or with STRATA_TEST_BROWSER=firefox its Firefox."""
    if BROWSER == "firefox":
        program = shutil.which("firefox-esr") or shutil.which("firefox") or missing("firefox")
        # This channel speaks WebDriver BiDi, so it needs no patched build.
        return playwright.firefox.launch(channel="moz-firefox", executable_path=program)
    program = shutil.which("chromium") or missing("chromium")
    return playwright.chromium.launch(executable_path=program, args=QUIET)


class Tab:
    """One browser tab. `errors` is what its console showed, and `foreign` what it asked others."""

    def __init__(self, context, server):
        self.server = server
        self.page = context.new_page()
        self.keys = self.page.keyboard
        self.foreign, self._logged, self._forgiven = [], [], [_FONT_ABANDONED]
        self.page.on("console", lambda log: log.type == "error" and self._logged.append(log.text))
        self.page.on("pageerror", lambda error: self._logged.append(str(error)))
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), self.refuse)

    def refuse(self, route):
        self.foreign.append(route.request.url)
        route.abort()

    def forgive(self, pattern):
        """Overlook console errors that the test provokes."""
        self._forgiven.append(pattern)

    @property
    def errors(self):
        return [
            text for text in self._logged if not any(re.search(p, text) for p in self._forgiven)
        ]

    def open(self, path, view="notebook"):
        self.path = Path(path)
        self.page.goto(f"{self.server.url}/#/{view}?path={quote(str(path))}")
        if view == "notebook":
            self.await_saved()
        return self

    def cell(self, cell_id):
        return self.page.locator(f'[data-cell-id="{cell_id}"]')

    def editor(self, cell_id):
        return self.cell(cell_id).locator(".cell-source .cm-content")

    def outputs(self, cell_id):
        return self.cell(cell_id).locator(".outputs")

    def frame(self, cell_id):
        """The sandboxed frame among a cell's outputs."""
        return self.cell(cell_id).frame_locator("iframe")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def type_at_end(self, cell_id, text):
        self.editor(cell_id).click()
        self.keys.press("ControlOrMeta+End")
        self.keys.type(text)

    def replace(self, cell_id, text):
        editor = self.editor(cell_id)
        # 10 ms after it gains focus, CodeMirror sets its own selection, over the one `fill` makes.
        editor.evaluate("e => (e.focus(), new Promise(done => setTimeout(done, 20)))")
        editor.fill(text)

    def run(self, cell_id, status="ready"):
        self.button("Run cell", self.cell(cell_id)).click()
        self.await_status(cell_id, status)

    def run_all(self):
        self.button("Run all").click()
        self.await_saved()

    def panel(self, title):
        self.button(title, self.page.get_by_role("navigation")).click()
        return self.page.get_by_role("complementary", name=title)

    def submit_dialog(self, action, **fields):
        dialog = self.page.get_by_role("dialog")
        for name, value in fields.items():
            field = dialog.locator(f"[name={name}]")
            is_list = field.evaluate("field => field.tagName") == "SELECT"
            field.select_option(value) if is_list else field.fill(value)
        self.button(action, dialog).click()
        return dialog

    def await_status(self, cell_id, status):
        expect(self.cell(cell_id)).to_have_attribute("data-status", status)

    def await_saved(self):
        """Connected, with all typing saved and nothing running or queued."""
        expect(self.button("Run all")).to_be_visible()
        expect(self.page.locator(".activity")).to_have_text("Saved")

    def file(self, cell_id):
        return self.path / "cells" / f"{cell_id}.py"

    def await_true(self, check, what):
        """Like `eventually`, but the browser's events keep flowing meanwhile."""
        return eventually(lambda: self.page.wait_for_timeout(20) or check(), what, interval=0)

    def await_file(self, cell_id, text):
        self.await_true(lambda: self.file(cell_id).read_text() == text, f"{text!r} on disk")


class Line:
    """Stands between a tab and its WebSocket, to hold back or cut what passes."""

    def __init__(self, page):
        self._held = None
        page.route_web_socket(re.compile("/ws/"), self._connect)

    def _connect(self, browser_end):
        self._browser_end, self._server_end = browser_end, browser_end.connect_to_server()
        browser_end.on_message(self._carry)

    def _carry(self, message):
        if self._held is None:
            self._server_end.send(message)
        else:
            self._held.append(message)

    def hold(self):
        """What the tab sends from now on is on its way, and does not arrive."""
        self._held = []

    def release(self):
        held, self._held = self._held, None
        for message in held:
            self._server_end.send(message)

    def cut(self):
        """Drop the connection, with whatever was on its way."""
        self._held = None
        self._server_end.close()
        self._browser_end.close()
