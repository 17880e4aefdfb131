"""What a notebook that is one file keeps in its state folder, since the file cannot hold it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from strata import system
from strata.notebook import atomic, files, locations
from strata.notebook.errors import NotebookError
from strata.notebook.formats.document import Document
from strata.notebook.formats.matching import KnownCell, assign_ids
from strata.notebook.limits import MAX_IPYNB_BYTES

_FILE = "cells.json"
_MAX_GONE = 100


class KnownCells(Struct, dict=True):
    """The ids of the cells in one version of a file, and the sources by which to find them again.

    A script cannot show that a source ends in blank lines, so that is remembered here too.
    """

    digest: str  # Of the file.
    cells: list[KnownCell]
    gone: list[KnownCell] = []  # Oldest first. A checkout or a paste may bring one back.

    is_saved = False

    @classmethod
    def identify(
        cls, document: Document, digest: str, found: list[KnownCell], last: KnownCells | None
    ) -> KnownCells:
        """`found` has the ids that the file gives. `last` is this process's previous reading."""
        if document.has_ids and len({cell.id for cell in found if cell.id}) == len(found):
            known = cls(digest, found)
            known.is_saved = True  # There is nothing to remember.
            return known
        saved = cls._load(document.path)
        if saved and saved.digest == digest and saved._fits(found):
            return saved
        # Another process may have saved since our last reading.
        base = (saved if last is None or last.is_saved else None) or last or cls("", [])
        before = {cell.id: cell for cell in base.cells}
        cells = []
        for cell_id, cell in zip(assign_ids(base.cells, found, base.gone), found, strict=True):
            old = before.get(cell_id)
            is_same = old and (old.kind, old.source.rstrip("\n")) == (cell.kind, cell.source)
            keeps_ending = is_same and not document.holds_final_newlines
            cells.append(
                old if old and keeps_ending else KnownCell(cell_id, cell.kind, cell.source)
            )
        return base.followed_by(digest, cells)

    def followed_by(self, digest: str, cells: list[KnownCell]) -> KnownCells:
        present = {cell.id for cell in cells}
        gone = [cell for cell in (*self.gone, *self.cells) if cell.id not in present]
        return KnownCells(digest, cells, gone[-_MAX_GONE:])

    def save(self, path: Path) -> None:
        if not self.is_saved:
            locations.make_runtime_folder(path)
            atomic.write_atomically(locations.runtime_path(path, _FILE), msgspec.json.encode(self))
            self.is_saved = True

    def _fits(self, found: Sequence[KnownCell]) -> bool:
        """The notebook's file is the truth, whatever has been done to this one."""
        is_distinct = len({cell.id for cell in self.cells}) == len(self.cells)
        return is_distinct and [c.content for c in self.cells] == [c.content for c in found]

    @classmethod
    def _load(cls, path: Path) -> KnownCells | None:
        with suppress(OSError, NotebookError, ValueError, msgspec.DecodeError):
            raw = files.read_bytes(locations.runtime_path(path, _FILE), 0, MAX_IPYNB_BYTES)
            known = msgspec.json.decode(raw, type=cls)
            ids = [cell.id for cell in (*known.cells, *known.gone)]
            if len(set(ids)) == len(ids) and all(each and each.isprintable() for each in ids):
                known.is_saved = True
                return known
        return None


class CellCopies:
    """Each Python cell and its tests as a file, for pytest and `inspect.getsource` to read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: dict[str, str] = {}
        self._inode: int | None = None

    def update(self, texts: Iterable[tuple[str, str]]) -> None:
        inode = files.inode_of(locations.state_folder(self._path) / locations.CELLS)
        if inode != self._inode:
            self._written = {}
        if (wanted := dict(texts)) == self._written:
            return
        folder = locations.make_runtime_folder(self._path, locations.CELLS)
        for name in (self._written.keys() or files.names_in(folder)) - wanted.keys():
            with suppress(OSError):
                os.unlink(folder / name)
        for name, text in wanted.items():
            if self._written.get(name) != text:
                with suppress(OSError):  # An id may be too long for a file's name.
                    _write_if_different(folder / name, text.encode(errors="replace"))
        self._written, self._inode = wanted, files.inode_of(folder)


def _write_if_different(path: Path, content: bytes) -> None:
    with suppress(OSError, NotebookError):
        if files.read_bytes(path, system.NO_FOLLOW) == content:
            return
    with atomic.staged(path, content) as temporary:
        os.replace(temporary, path)
