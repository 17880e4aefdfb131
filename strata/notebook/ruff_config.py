"""The ruff configuration of a folder notebook's cells/, whose files are not modules."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from strata.notebook import atomic, decoding, files, locations
from strata.notebook.errors import NotebookError

FILE = ".ruff.toml"
_HEADER = "# Strata keeps this file up to date. To edit it yourself, remove this line.\n"
_RULES = """
[lint.extend-per-file-ignores]
"*" = [
    "F401", "F811", "UP010", "TC001", "TC002", "TC003",  # Other cells use this one's imports.
    "F821",  # Other cells define names that this one uses.
    "B018", "E703",  # A last expression is the cell's output, unless a semicolon hides it.
    "F704", "PLE1142",  # A cell may await.
]
"""
_TOOL_TABLE = re.compile(rb"(?m)^\s*(\[\[?\s*)?tool\.ruff\b")


def update_ruff_config(folder: Path, may_create: bool = True) -> None:
    """Write the configuration, unless cells/ has someone's own.

    Ruff reads only the nearest configuration, so this one extends the next one up.
    """
    cells = locations.inside(folder, locations.CELLS)
    old = decoding.normalize(_read(cells / FILE).decode(errors="replace"))
    if not old.startswith(_HEADER) and (config_in(cells) or not may_create):
        return
    parent = _nearest_config(cells.parent)
    extend = f"extend = {json.dumps(os.path.relpath(parent, cells))}\n" if parent else ""
    if (new := _HEADER + extend + _RULES) != old:
        atomic.write_atomically(cells / FILE, new.encode())


def _nearest_config(start: Path) -> Path | None:
    """It stops at the repository's root, as another checkout would not have what is above."""
    for folder in (start, *start.parents):
        if (found := config_in(folder)) or os.path.exists(folder / ".git"):
            return found
    return None


def config_in(folder: Path) -> Path | None:
    for name in (FILE, "ruff.toml"):
        if os.path.isfile(folder / name):
            return folder / name
    project = folder / "pyproject.toml"
    return project if _TOOL_TABLE.search(_read(project)) else None


def _read(path: Path) -> bytes:
    with suppress(OSError, NotebookError):
        return files.read_bytes(path)
    return b""
