"""Editing cells: their sources, tests, order and variants."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from strata.notebook.document import Cell
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import SourceConflict
from strata.notebook.saving import SaveResult
from strata.session.errors import CellBusy
from strata.session.events import GraphChanged, NotebookChanged
from strata.session.presence import Seat, SoftLocks

if TYPE_CHECKING:
    from strata.session.session import Session


class Cells:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.locks = SoftLocks(session.options.lock_seconds)

    def updated_by(self, cell: Cell) -> str | None:
        """A source edit leaves the manifest alone, so its author is runtime state."""
        noted = self._session.memory.recall("updated_by", cell.id)
        return noted if isinstance(noted, str) else cell.entry.updated_by

    def edit(
        self,
        cell_id: str,
        source: str,
        author: str = "local",
        *,
        force: bool = False,
        base_hash: str | None = None,
        seat: Seat | None = None,
    ) -> Cell:
        """Save a cell's source. `force` overrides a soft lock, but never a stale `base_hash`."""
        session = self._session
        session.disk.check_writable()
        cell = self._idle_cell(cell_id)
        if not force:
            self.locks.check(cell_id, author)
        try:
            session.disk.write_source(cell, source, base_hash)
        except SourceConflict:
            session.reload()
            raise
        self.locks.take(cell_id, author)
        session.memory.note("updated_by", cell_id, author)
        edited = session.notebook.with_source(cell_id, source)
        if seat:
            session.presence.focus(seat, cell_id, author)
            session.adopt(edited, GraphChanged([cell_id], seat))
        else:
            session.adopt(edited, NotebookChanged())
            session.presence.visit(author, cell_id)
        if session.disk.fault:
            session.reload()  # This may have been the file that was missing.
        return edited.cell(cell_id)

    async def add(
        self,
        source: str = "",
        language: str | None = None,
        *,
        after: str | None = None,
        before: str | None = None,
        file: str | None = None,
        author: str | None = None,
    ) -> Cell:
        """Add a cell, by default last. `file` adopts an unlisted file of cells/ where it is."""
        saved = await self._session.disk.save(
            lambda editor: editor.add_cell(source, language, after, before, file, author),
            NotebookChanged(),
        )
        return self._session.notebook.cell(saved.cell_id or "")

    async def delete(self, cell_id: str) -> None:
        self._idle_cell(cell_id)
        await self._session.disk.save(
            lambda editor: editor.remove_cell(self._session.notebook, cell_id), NotebookChanged()
        )

    async def reorder(self, cell_ids: Iterable[str]) -> None:
        await self._session.disk.save(lambda editor: editor.reorder(cell_ids), NotebookChanged())

    async def set_language(self, cell_id: str, language: str) -> None:
        self._idle_cell(cell_id)
        await self._session.disk.save(
            lambda editor: editor.set_language(cell_id, language), NotebookChanged()
        )

    async def set_tests(self, cell_id: str, source: str) -> None:
        """A blank source deletes the file."""

        def write(editor: NotebookEditor) -> SaveResult:
            editor.write_tests(self._session.notebook.cell(cell_id), source)
            return SaveResult(changed=True)

        await self._session.disk.save(write, NotebookChanged())

    async def choose_variant(
        self, group: str, active: str | None = None, mode: str | None = None
    ) -> None:
        """A name that no cell has yet is saved too. The group's cells then have a diagnostic."""
        await self._session.disk.save(
            lambda editor: editor.set_variant(group, active, mode), GraphChanged()
        )
        self._restate_variants(group)

    async def add_variant(self, group: str, author: str | None = None) -> Cell:
        """Copy the group's active variant, and activate the copy."""
        saved = await self._session.disk.save(
            lambda editor: editor.add_variant(self._session.notebook, group, author),
            NotebookChanged(),
        )
        self._restate_variants(group)
        return self._session.notebook.cell(saved.cell_id or "")

    def find(self, cell_id: str) -> Cell:
        """A cell by id, even one that was added on disk a moment ago. Raises `NotFound`."""
        if cell_id not in self._session.notebook.positions:
            self._session.reload()
        return self._session.notebook.cell(cell_id)

    def _restate_variants(self, group: str) -> None:
        if variants := self._session.notebook.variants.get(group):
            self._session.restate(variants.members)

    def _idle_cell(self, cell_id: str) -> Cell:
        cell = self.find(cell_id)
        if self._session.runner.running == cell_id:
            raise CellBusy("this cell is running; stop it or wait for it first", cell_id)
        return cell
