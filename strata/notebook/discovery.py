"""Finding the notebooks under a folder."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from msgspec import Struct

from strata.notebook import atomic, decoding, files, locations
from strata.notebook.errors import NotebookError
from strata.notebook.git import last_update
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.manifest import parse_manifest
from strata.notebook.single_file import implied_identity, read_file
from strata_kernel.common.project import ENVIRONMENT_MARKERS

_MAX_DISCOVERED = 500
_SKIPPED = {"node_modules", "venv", "__pycache__", "site-packages", "build", "dist", "target"}
_SETTINGS = re.compile(rb'"strata"|tool\.strata')


class NotebookSummary(Struct, frozen=True):
    """A notebook that was found. Only `path` is set if its manifest cannot be read."""

    path: Path
    name: str | None = None
    notebook_id: str | None = None
    updated_at: datetime | None = None
    edited_at: datetime | None = None  # The later of that and the last save of a cell.


def is_notebook(path: Path) -> bool:
    """Whether it is one to list, or to delete. It may still fail to load."""
    if not locations.is_single_file(path):
        return os.path.isfile(path / locations.MANIFEST)
    if path.suffix.lower() == ".ipynb":
        return os.path.isfile(path)
    from strata.notebook.formats.script import has_markers

    with suppress(OSError, NotebookError):
        return has_markers(files.read_bytes(path))
    return False


def discover(root: Path, depth: int = 4) -> list[NotebookSummary]:
    """The notebooks under `root`, newest first."""
    found = map(_summarize, islice(notebook_paths(root, depth), _MAX_DISCOVERED))
    return sorted(found, key=lambda n: (-n.updated_at.timestamp() if n.updated_at else 0, n.path))


def notebook_paths(root: Path, depth: int = 4) -> Iterator[Path]:
    """Nearest first. Symlinks are not followed, and notebooks are not searched."""
    queue = deque([(Path(os.path.realpath(root)), 0)])
    while queue:
        path, level = queue.popleft()
        if is_notebook(path):
            yield path
        elif level < depth and (level == 0 or _is_searched(path)):
            with suppress(OSError), os.scandir(path) as entries:
                names = sorted(entry.name for entry in entries if _may_hold_notebook(entry))
                queue += ((path / name, level + 1) for name in names)


def _is_searched(folder: Path) -> bool:
    """Whether to look inside a folder. One that is not searched may still be a notebook itself."""
    if folder.name in _SKIPPED or folder.name.startswith("."):
        return False
    return not any(os.path.exists(folder / name) for name in ENVIRONMENT_MARKERS)


def _may_hold_notebook(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir(follow_symlinks=False):
        return not entry.name.endswith(atomic.TEMPORARY_SUFFIX)
    is_hidden = entry.name.startswith(".")  # Such as the backup that Jupyter makes as it saves.
    is_named_so = entry.name.lower().endswith((".ipynb", ".py"))
    return is_named_so and not is_hidden and entry.is_file(follow_symlinks=False)


def _summarize(path: Path) -> NotebookSummary:
    return (_summarize_file if locations.is_single_file(path) else _summarize_folder)(path)


def _summarize_file(path: Path) -> NotebookSummary:
    """Only a file that mentions Strata can have been given a name, so no other is parsed."""
    with suppress(OSError, NotebookError, ValueError, OverflowError):
        status = path.stat()
        found = implied_identity(path)
        if status.st_size <= MAX_FILE_BYTES and _SETTINGS.search(files.read_bytes(path)):
            found = vars(read_file(path).manifest)
        saved = datetime.fromtimestamp(status.st_mtime, UTC)
        return NotebookSummary(path, found["name"], found["notebook_id"], saved, saved)
    return NotebookSummary(path)


def _summarize_folder(folder: Path) -> NotebookSummary:
    path = folder / locations.MANIFEST
    with suppress(NotebookError):
        text = decoding.decode(files.read_manifest_bytes(folder), path)
        # Only the top-level keys matter, and skipping the cells saves most of the time.
        for part in (re.split(r"^\[\[cells\]\]", text, maxsplit=1, flags=re.MULTILINE)[0], text):
            with suppress(NotebookError):
                found = parse_manifest(part, path)
                updated = last_update(folder, found.updated_at)
                edited = max(filter(None, (updated, _last_save(folder))), default=None)
                return NotebookSummary(folder, found.name, found.notebook_id, updated, edited)
    return NotebookSummary(folder)


def _last_save(folder: Path) -> datetime | None:
    """When a file in cells/ was last written."""
    with (
        suppress(OSError, ValueError, OverflowError),
        os.scandir(folder / locations.CELLS) as entries,
    ):
        saved = (e for e in entries if e.is_file(follow_symlinks=False) and e.name[0] != ".")
        return datetime.fromtimestamp(max(entry.stat().st_mtime for entry in saved), UTC)
    return None
