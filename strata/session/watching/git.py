"""Whether git is in the middle of changing the files, which are then in no state to be read."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from strata.notebook import files
from strata.notebook.errors import NotebookError

# How many seconds after its last change each sign counts. A lock outlives a crash, and a rebase
# that has stopped is waiting for the user's edits.
_SIGNS = {"index.lock": 5.0, "rebase-merge": 0.4, "rebase-apply": 0.4}


def git_folder(notebook: Path) -> Path | None:
    for folder in (notebook, *notebook.parents):
        if os.path.isdir(marker := folder / ".git"):
            return marker
        with suppress(OSError, NotebookError):  # In a work tree or submodule it is a pointer.
            pointer = os.fsdecode(files.read_bytes(marker))
            return folder / pointer.removeprefix("gitdir:").strip()
    return None


def is_at_work(folder: Path | None) -> bool:
    for name, seconds in _SIGNS.items() if folder else ():
        with suppress(OSError, ValueError):
            if abs(time.time() - os.stat(f"{folder}/{name}").st_mtime) < seconds:
                return True
    return False
