"""Finding the results and history of a notebook file that another program has renamed."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from strata import system
from strata.notebook import files, locations
from strata.notebook.document import Notebook
from strata.notebook.errors import NotebookError
from strata.notebook.single_file import forget_reading


def adopt_state(notebook: Notebook) -> bool:
    """Give a file that has no state folder the one left by a file with most of the same code.

    If it does, the notebook must be loaded again, since that folder may know its cells' ids.
    """
    state = locations.state_folder(notebook.path)
    if not locations.is_single_file(notebook.path) or os.path.lexists(state):
        return False
    texts = {text for _, text in notebook.python_files() if text.strip()}
    with suppress(OSError, NotebookError):
        shares = {old: _share_in_common(old, texts) for old in _abandoned(notebook.path)}
        if shares and shares[best := max(shares, key=shares.__getitem__)] > 0.5:
            best.rename(state)
            # Its scripts name the old path, so it is made again.
            shutil.rmtree(state / ".venv", ignore_errors=True)
            forget_reading(notebook.path)
            return True
    return False


def _abandoned(notebook: Path) -> Iterator[Path]:
    """The state folders of this folder's files of the same kind that are no longer there."""
    for name in sorted(files.names_in(notebook.parent / locations.RUNTIME)):
        old = notebook.with_name(name)
        if old.suffix.lower() == notebook.suffix.lower() and not os.path.lexists(old):
            with suppress(NotebookError):  # A link leads out of it.
                locations.runtime_path(old, locations.CELLS)
                yield locations.state_folder(old)


def _share_in_common(state: Path, texts: set[str]) -> float:
    paths = (state / locations.CELLS / name for name in files.names_in(state / locations.CELLS))
    copies = (files.read_bytes(path, system.NO_FOLLOW) for path in paths if path.suffix == ".py")
    old = {each.decode(errors="replace") for each in copies if each.strip()}
    return len(old & texts) / max(len(old), len(texts), 1)
