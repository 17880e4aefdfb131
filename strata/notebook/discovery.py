"""Finding the notebooks under a folder."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path

from msgspec import Struct

from strata.notebook import files
from strata.notebook.errors import NotebookError
from strata.notebook.manifest import parse_manifest

_SKIPPED = {"node_modules", "venv", "__pycache__", "site-packages", "build", "dist", "target"}


class NotebookSummary(Struct, frozen=True):
    """A notebook that was found. Only `path` is set if its manifest cannot be read."""

    path: Path
    name: str | None = None
    notebook_id: str | None = None
    updated_at: datetime | None = None


def is_notebook(path: Path) -> bool:
    return os.path.isfile(path / files.MANIFEST)


def discover(root: Path, depth: int = 4, limit: int = 500) -> list[NotebookSummary]:
    """The notebooks under `root`, newest first."""
    found = map(_summarize, islice(notebook_folders(root, depth), limit))
    return sorted(found, key=lambda n: (-n.updated_at.timestamp() if n.updated_at else 0, n.path))


def notebook_folders(root: Path, depth: int = 4) -> Iterator[Path]:
    """Nearest first. Symlinks are not followed, and notebooks are not searched."""
    queue = deque([(Path(os.path.realpath(root)), 0)])
    while queue:
        folder, level = queue.popleft()
        if is_notebook(folder):
            yield folder
        elif level < depth and (level == 0 or folder.name not in _SKIPPED):
            with suppress(OSError), os.scandir(folder) as entries:
                names = [e.name for e in entries if e.is_dir(follow_symlinks=False)]
                queue += ((folder / n, level + 1) for n in sorted(names) if not n.startswith("."))


def _summarize(folder: Path) -> NotebookSummary:
    path = folder / files.MANIFEST
    with suppress(NotebookError):
        text = files.decode(files.read_manifest_bytes(folder), path)
        # Only the top-level keys matter, and skipping the cells saves most of the time.
        for part in (re.split(r"^\[\[cells\]\]", text, maxsplit=1, flags=re.MULTILINE)[0], text):
            with suppress(NotebookError):
                manifest = parse_manifest(part, path)
                return NotebookSummary(
                    folder, manifest.name, manifest.notebook_id, manifest.updated_at
                )
    return NotebookSummary(folder)
