"""The paths that matter to a notebook, and which part of it each one belongs to."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from strata.cache.caches import FileUse
from strata.environments.environment import SYNC_INPUTS
from strata.notebook import files
from strata.notebook.document import Notebook, language_of, tests_file
from strata.session.watching.monitor import WatchTargets
from strata_kernel.common.disk import MIRRORS, OUR_OWN, is_our_own

PathRole = Literal["document", "environment", "data", "results"]

_MAX_DATA_FOLDERS = 100  # With a watch each. The rest are only polled.
_MAX_TREE_ENTRIES = 2000
_NOT_ENTERED = OUR_OWN | {".git"}


class WatchedPaths:
    """The paths to watch for one notebook. Data files outside `root` are left out.

    Making one reads the disk, so do it in a thread.
    """

    def __init__(
        self, notebook: Notebook, uses: Iterable[FileUse], index: Path, root: Path | None
    ) -> None:
        top = str(notebook.path)
        self._cells = cells = os.path.join(top, files.CELLS)
        sources = {os.path.normpath(os.path.join(cells, cell.file)) for cell in notebook.cells}
        sources |= {os.path.realpath(path) for path in sources if os.path.islink(path)}
        tests = (os.path.join(cells, tests_file(c.id)) for c in notebook.cells if c.test_source)
        folders = {cells, *(folder for path in sources for folder in _between(top, path))}
        document = {os.path.join(top, files.MANIFEST), *sources, *tests, *folders}
        self._document = document | {top}
        self._environment = {os.path.join(top, name) for name in SYNC_INPUTS}
        self._results = {str(index), f"{index}-wal"}

        used = {(use.path, use.is_deep) for use in uses if _may_follow(use.path, top, root)}
        self._data = {path for path, _ in used}
        for path in {path for path, is_deep in used if is_deep}:
            self._data.update(islice(_below(path), _MAX_TREE_ENTRIES))
        data_folders = {
            path if os.path.isdir(path) else os.path.dirname(path) for path in self._data
        }
        nearest = sorted(
            data_folders, key=lambda folder: (not folder.startswith(top), len(folder), folder)
        )
        self.targets = WatchTargets(
            frozenset({top, *folders, *nearest[:_MAX_DATA_FOLDERS]}),
            sorted(document | self._environment | self._results),
            sorted(self._data - document),
        )

    def roles_of(self, path: str) -> Iterator[PathRole]:
        """Swap files, backups and the like have no role, unless a cell lists their folder."""
        folder, name = os.path.split(path)
        looks_like_cell = folder == self._cells and language_of(name) and name[0] not in ".#"
        if path in self._document or looks_like_cell:
            yield "document"
        if path in self._environment:
            yield "environment"
        if path in self._results:
            yield "results"
        elif path in self._data or (folder in self._data and name not in OUR_OWN):
            yield "data"


def _between(top: str, path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)).startswith(top + os.sep):
        yield path


def _may_follow(path: str, top: str, root: Path | None) -> bool:
    if "\0" in path or MIRRORS in path or is_our_own(path, top):
        return False
    return root is None or Path(os.path.realpath(path)).is_relative_to(root)


def _below(top: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(set(subfolders) - _NOT_ENTERED)
        yield from (os.path.join(folder, name) for name in (*subfolders, *names))
