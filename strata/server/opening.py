"""`strata-notebook PATH`: which folder it serves, and showing it in a browser."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from threading import Thread
from urllib.parse import quote

from msgspec import Struct

from strata.notebook import locations
from strata.notebook.errors import NotebookError


class StartPage(Struct, frozen=True):
    """The page that a server was started for: a notebook's, or else the home page."""

    notebook: Path | None = None
    in_browser: bool = False

    @property
    def fragment(self) -> str:
        return f"#/notebook?path={quote(os.fsencode(self.notebook))}" if self.notebook else ""


def find_start(path: Path, in_browser: bool) -> tuple[Path, StartPage]:
    """The folder to serve, and the page. Raises `NotebookError` for a file that cannot open."""
    real = locations.real_notebook_path(path.expanduser())
    in_browser = in_browser and _is_at_a_desktop()
    if real.is_dir():
        return real, StartPage(real if (real / locations.MANIFEST).exists() else None, in_browser)
    if not real.exists():
        raise NotebookError("no such file or folder", path)
    from strata.notebook.document import load_notebook

    own = load_notebook(real).folder
    folder = Path(os.path.commonpath([own, locations.file_behind(real).parent]))
    if folder != own and folder == folder.parent:
        raise NotebookError("it links to a file with which it shares no folder to serve", path)
    return folder, StartPage(real, in_browser)


def _is_at_a_desktop() -> bool:
    """Without a display, Python would start a text browser in the server's own terminal."""
    has_display = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    is_terminal = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
    return is_terminal and (has_display or sys.platform != "linux")


def show_in_browser(url: str) -> None:
    """Anyone on the machine can read a command line, so `url` must hold no token."""
    import webbrowser

    Thread(target=webbrowser.open, args=[url], daemon=True).start()  # Some wait until they close.
