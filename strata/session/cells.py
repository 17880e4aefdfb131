"""Adding and editing cells: their sources, tests, order and variants."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from strata.notebook import decoding
from strata.notebook.document import Cell, Notebook
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import SourceConflict, WouldWait
from strata.notebook.folder import tests_file
from strata.notebook.saving import SaveResult
from strata.scheduler.runner import Runner
from strata.session.errors import CellBusy
from strata.session.events import Event, GraphChanged, NotebookChanged
from strata.session.open_document import OpenDocument
from strata.session.presence import Participant, Presence, SoftLocks
from strata.session.replaced_files import MAX_HELD, ReplacedFileGuard
from strata.session.runtime_notes import RuntimeNotes

_FINISH_SECONDS = 0.02  # A run that follows a save does not wait for its write-back.


class CellEditor:
    """The operations that edit a session's cells."""

    def __init__(
        self,
        document: OpenDocument,
        runner: Runner,
        notes: RuntimeNotes,
        presence: Presence,
        lock_seconds: float,
    ) -> None:
        self._document, self._runner, self._notes = document, runner, notes
        self._presence = presence
        self._replaced_files = ReplacedFileGuard(document.editor)
        self._unflushed: set[str] = set()
        self.locks = SoftLocks(lock_seconds)

    def updated_by(self, cell: Cell) -> str | None:
        """A source edit leaves the manifest alone, so its author is runtime state."""
        noted = self._notes.get("updated_by", cell.id)
        return noted if isinstance(noted, str) else cell.entry.updated_by

    async def edit(
        self,
        cell_id: str,
        source: str,
        author: str = "local",
        *,
        force: bool = False,
        base_hash: str | None = None,
        participant: Participant | None = None,
    ) -> Cell:
        """Save a cell's source. `force` overrides a soft lock, but never a stale `base_hash`."""
        self._document.find_cell(cell_id)
        with self._keeping_if_refused(cell_id, source):
            async with self._document.saving():
                write = self._writer(cell_id, source, author, force, base_hash)
                try:
                    changed = write(False)  # Quicker than handing it to a thread.
                except WouldWait:
                    changed = await asyncio.to_thread(write, True)
                    self._document.check_open()
                edited, event = self._note_edit(cell_id, source, author, participant, changed)
                await self._document.adopt(edited, event)
        if not participant:
            self._presence.visit(author, cell_id)
        self._reload_if_broken()
        return edited.cell(cell_id)

    def edit_at_once(
        self,
        cell_id: str,
        source: str,
        author: str,
        *,
        force: bool,
        base_hash: str | None,
        participant: Participant,
    ) -> None:
        """`edit`, but it raises `WouldWait` rather than wait, or keep other sessions waiting."""
        self._document.find_cell(cell_id)
        self._document.check_not_saving()
        if self._document.is_long:
            raise WouldWait("the edit may concern many cells", self._document.path)
        with self._keeping_if_refused(cell_id, source):
            changed = self._writer(cell_id, source, author, force, base_hash)(False)
        edited, event = self._note_edit(cell_id, source, author, participant, changed)
        self._document.adopt_at_once(edited, event)
        self._reload_if_broken()

    def _writer(
        self, cell_id: str, source: str, author: str, force: bool, base_hash: str | None
    ) -> Callable[[bool], bool]:
        """A function for any thread, which takes whether it may wait and saves the source."""
        cell = self._editable_cell(cell_id, author, force)
        guard = self._replaced_files.guard_for(cell)
        return lambda may_wait: self._document.write(
            lambda editor: editor.write_source(cell, source, base_hash, guard, may_wait)
        )

    def _editable_cell(self, cell_id: str, author: str, force: bool) -> Cell:
        self._document.check_writable()
        cell = self._idle_cell(cell_id)
        if not force:
            self.locks.check(cell_id, author)
        return cell

    @contextmanager
    def _keeping_if_refused(self, cell_id: str, source: str) -> Iterator[None]:
        try:
            yield
        except SourceConflict:
            file = self._document.notebook.cell(cell_id).file
            self._document.keep_in_history(cell_id, file, decoding.normalize(source), "conflict")
            self._document.reload()
            raise

    def _note_edit(
        self, cell_id: str, source: str, author: str, participant: Participant | None, changed: bool
    ) -> tuple[Notebook, Event]:
        """Returns the edited notebook to adopt, and how to announce that."""
        if changed:
            self._finish_saves_later(self._document.notebook.cell(cell_id))
        self.locks.take(cell_id, author)
        self._notes.set("updated_by", cell_id, author)
        edited = self._document.notebook.with_source(cell_id, source)
        if not participant:
            return edited, NotebookChanged()
        self._presence.focus(participant, cell_id, author)
        return edited, GraphChanged([cell_id], participant)

    def _reload_if_broken(self) -> None:
        if self._document.fault:
            self._document.reload()  # The edit may have been to the file that was missing.

    def keep_unsaved(self, cell_id: str, text: str, reason: str, is_tests: bool = False) -> None:
        """Put a text that a client will not save into the cell's history."""
        self._document.check_writable()
        cell = self._document.find_cell(cell_id)
        file = tests_file(cell_id) if is_tests else cell.file
        self._document.history.keep(cell_id, file, decoding.normalize(text), reason)

    async def add(
        self,
        source: str = "",
        language: str | None = None,
        *,
        after: str | None = None,
        before: str | None = None,
        file: str | None = None,
        author: str | None = None,
        copy_of: str | None = None,
    ) -> Cell:
        """Add a cell, by default last. `file` adopts an unlisted file of cells/ where it is.

        With `copy_of`, it takes that cell's settings, and as a variant a name of its own.
        """

        def add(editor: NotebookEditor) -> SaveResult:
            if copy_of is None or file is not None:
                return editor.add_cell(source, language, after, before, file, author)
            notebook, kind = self._document.notebook, language or "python"
            return editor.add_copy(notebook, copy_of, source, kind, after, before, author)

        saved = await self._save(add)
        return self._document.notebook.cell(saved.cell_id or "")

    async def reorder(self, cell_ids: Iterable[str]) -> None:
        await self._save(lambda editor: editor.reorder(cell_ids))

    async def set_language(self, cell_id: str, language: str) -> None:
        self._idle_cell(cell_id)
        await self._save(lambda editor: editor.set_language(cell_id, language))

    async def set_tests(self, cell_id: str, source: str) -> None:
        """A blank source deletes the file."""

        def write(editor: NotebookEditor) -> SaveResult:
            editor.write_tests(self._document.notebook.cell(cell_id), source)
            return SaveResult(changed=True)

        await self._save(write)

    async def choose_variant(
        self, group: str, active: str | None = None, mode: str | None = None
    ) -> None:
        """A name that no cell has yet is saved too. The group's cells then have a diagnostic."""
        await self._document.save(
            lambda editor: editor.set_variant(group, active, mode), GraphChanged()
        )
        self._announce_variants(group)

    async def add_variant(self, group: str, author: str | None = None) -> Cell:
        """Copy the group's active variant, and activate the copy."""
        saved = await self._save(
            lambda editor: editor.add_variant(self._document.notebook, group, author)
        )
        self._announce_variants(group)
        return self._document.notebook.cell(saved.cell_id or "")

    def close(self) -> None:
        self._finish_saves()
        self._replaced_files.release()

    async def _save(self, edit: Callable[[NotebookEditor], SaveResult]) -> SaveResult:
        return await self._document.save(edit, NotebookChanged())

    def _finish_saves_later(self, cell: Cell) -> None:
        if not self._unflushed:
            asyncio.get_running_loop().call_later(_FINISH_SECONDS, self._finish_saves)
        self._unflushed.add(cell.file)

    def _finish_saves(self) -> None:
        """Do the slow work that the saves do not depend on."""
        while self._unflushed:
            self._document.editor.start_writeback(self._unflushed.pop())
        self._replaced_files.release(keep=MAX_HELD)

    def _announce_variants(self, group: str) -> None:
        if variants := self._document.notebook.variants.get(group):
            self._document.announce_statuses(variants.members)

    def _idle_cell(self, cell_id: str) -> Cell:
        cell = self._document.find_cell(cell_id)
        if self._runner.running == cell_id:
            raise CellBusy(cell_id)
        return cell
