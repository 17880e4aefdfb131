"""Checks that no path of a notebook's leads outside the folder that a server permits."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from strata.notebook import locations
from strata.notebook.document import Notebook, load_notebook
from strata.notebook.errors import NotANotebook, NotebookError
from strata_kernel.common.disk import exists

_OPENED_BY_SERVER = (locations.RUNTIME, ".venv", "pyproject.toml", "uv.lock", ".python-version")
_PACKAGES = ".venv/lib/*/site-packages"  # The server lists it, and names what changed there.
_RUNTIME_DEPTH = 2  # Not each blob: there are too many, and each is checked as it is read.


def load_confined(path: Path, root: Path | None, previous: Notebook | None = None) -> Notebook:
    """The notebook at the real path `path`, which must not lead outside `root`."""
    notebook = load_notebook(path, previous, root)
    if notebook.path != path:
        raise NotANotebook("it has been replaced by a link", path)
    if root:
        check_confined(notebook, root)
    return notebook


def check_confined(notebook: Notebook, root: Path) -> None:
    """Raise if a path leads outside `root`. Loading has checked the cells' files already."""
    if not notebook.working_dir.is_relative_to(root):
        manifest = notebook.storage.settings_file
        raise NotebookError("working_dir leads outside the permitted folder", manifest)
    opened = (notebook.folder / name for name in _OPENED_BY_SERVER)
    state = locations.state_folder(notebook.path)
    links = _links(str(state), _RUNTIME_DEPTH)
    for path in chain(opened, [state], notebook.folder.glob(_PACKAGES), links):
        if not Path(os.path.realpath(path)).is_relative_to(root):
            raise NotebookError("this leads outside the permitted folder", path)
        if os.path.islink(path) and not os.path.exists(path) and exists(path):
            raise NotebookError(
                "this server follows no link here; put what it names in its place", path
            )


def _links(folder: str, depth: int) -> Iterator[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield Path(entry.path)
            elif depth > 1 and entry.is_dir():
                yield from _links(entry.path, depth - 1)
