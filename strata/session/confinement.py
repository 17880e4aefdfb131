"""Keeps the server from following a notebook's paths out of the permitted folder.

The document layer already keeps cell files inside the notebook itself.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from strata.notebook import files
from strata.notebook.document import Notebook
from strata.notebook.errors import NotebookError

_OPENED_BY_US = (files.RUNTIME, ".venv", "pyproject.toml", "uv.lock", ".python-version")
_PACKAGES = ".venv/lib/*/site-packages"  # We list it, and name what changed there.
_RUNTIME_DEPTH = 2  # Not each blob: there are too many, and each is checked as it is read.


def check_confined(notebook: Notebook, root: Path) -> None:
    """Raises `NotebookError` naming the path that leads outside `root`."""
    if not notebook.working_dir.is_relative_to(root):
        manifest = notebook.path / files.MANIFEST
        raise NotebookError("working_dir leads outside the permitted folder", manifest)
    for name in _OPENED_BY_US:
        if not Path(os.path.realpath(notebook.path / name)).is_relative_to(root):
            raise NotebookError("this leads outside the permitted folder", notebook.path / name)
    installed = map(str, notebook.path.glob(_PACKAGES))
    for link in (*installed, *_links(str(notebook.path / files.RUNTIME), _RUNTIME_DEPTH)):
        if not Path(os.path.realpath(link)).is_relative_to(root):
            raise NotebookError("this leads outside the permitted folder", link)


def _links(folder: str, depth: int) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield entry.path
            elif depth > 1 and entry.is_dir():
                yield from _links(entry.path, depth - 1)
