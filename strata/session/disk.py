"""Keeps a session and its folder in step. The files are the truth."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from strata.notebook import files
from strata.notebook.document import Cell, Notebook, conflict_line, tests_file
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import NotANotebook, NotebookError
from strata.notebook.history import SourceHistory
from strata.notebook.saving import SaveResult
from strata.session.displaced import Displaced
from strata.session.events import (
    DiagnosticsChanged,
    Event,
    GraphChanged,
    NotebookChanged,
    SavedOutside,
)

if TYPE_CHECKING:
    from strata.session.session import Session


class Disk:
    """`fault` is why the files cannot be used, while the session shows the last good state."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._saving = asyncio.Lock()
        self.history = SourceHistory(session.path)
        self.editor = NotebookEditor(session.path, self.history.keep)
        self.fault: NotebookError | None = None

    @cached_property
    def unlisted_files(self) -> list[str]:
        return self._session.notebook.unlisted_files()

    @property
    def is_gone(self) -> bool:
        return isinstance(self.fault, NotANotebook)

    @property
    def is_saving(self) -> bool:
        return self._saving.locked()

    def reload(self) -> NotebookError | None:
        """Decides by content, so our own writes do not echo."""
        if self.is_saving:
            return self.fault  # The files are mid-change, and the save ends by reading them.
        return self._take_up()

    def reload_file(self, path: str) -> None:
        """`reload`, when only `path` may have changed. For a cell's file, no other is read."""
        notebook = self._session.notebook
        file = os.path.relpath(path, notebook.path / files.CELLS)
        cell = next((cell for cell in notebook.cells if cell.file == file), None)
        if cell and not self.fault and not self._saving.locked():
            with suppress(OSError, NotebookError):
                real = files.inside(notebook.path, path)
                text = files.decode(files.read_bytes(real), path)
                if text == cell.source:
                    return
                if not conflict_line(text, cell.language):
                    self._adopt_outside(notebook.with_source(cell.id, text))
                    return
        self.reload()

    def write_source(self, cell: Cell, text: str, base_hash: str | None) -> None:
        """Save `text`. Neither `cell.source` nor what an editor is saving just now is lost."""
        hold = partial(self._session.feature(Displaced).hold, cell)
        if self.editor.write_source(cell, text, base_hash, hold):
            self._session.feature(Displaced).write_back_soon(cell)

    def check_writable(self) -> None:
        self._session.check_open()
        self._session.options.holds.check_writable(self._session.path)

    async def save(
        self, edit: Callable[[NotebookEditor], SaveResult], announcement: Event | None = None
    ) -> SaveResult:
        """Make one structural edit on top of what is on disk now.

        It runs in a thread, since rewriting a long manifest with its comments takes a while.
        """
        async with self._saving:
            self.check_writable()
            if fault := self._take_up():
                raise fault
            saved = await asyncio.to_thread(edit, self.editor)
            self._session.check_open()
            self._session.secrets.remember(saved.blanked)
            before = self._session.notebook
            if fault := self._take_up(announcement, is_ours=True):
                raise fault
            if announcement and self._session.notebook is before:
                self._session.emit(announcement)  # Whoever asked is waiting for it.
        self._session.share_secrets()
        return saved

    async def settle(self) -> None:
        """Wait for the saves in progress."""
        async with self._saving:
            pass

    def _take_up(self, saved: Event | None = None, is_ours: bool = False) -> NotebookError | None:
        """With `is_ours`, the files were just changed by a save that `saved` announces."""
        session = self._session
        before = (str(self.fault), self.unlisted_files)
        try:
            notebook = session.load(session.notebook)
        except NotebookError as error:
            self.fault = error
        else:
            self.fault = None
            self.unlisted_files = notebook.unlisted_files()
            if notebook is not session.notebook:
                if is_ours:
                    self._adopt_own(notebook, saved)
                else:
                    self._adopt_outside(notebook)
        if before != (str(self.fault), self.unlisted_files):
            session.emit(DiagnosticsChanged())
        return self.fault

    def _adopt_own(self, new: Notebook, announcement: Event | None) -> None:
        """No structural edit changes a source, so an editor must have saved that one meanwhile."""
        old = self._session.notebook
        if rewritten := [cell.id for cell in _rewritten(old, new)]:
            for cell in map(old.cell, rewritten):
                self._keep(cell.id, cell.file, cell.source, "reload")
            self._session.emit(SavedOutside(rewritten))
            announcement = NotebookChanged()
        self._session.adopt(new, announcement)

    def _adopt_outside(self, new: Notebook) -> None:
        old = self._session.notebook
        tests_changed = False
        for cell in old.cells:
            now = new.cell(cell.id) if cell.id in new.positions else None
            if now is None or now.source != cell.source:
                self._keep(cell.id, cell.file, cell.source, "reload")
            if now is None or now.test_source != cell.test_source:
                self._keep(cell.id, tests_file(cell.id), cell.test_source, "reload")
                tests_changed = True
        rewritten = [cell.id for cell in _rewritten(old, new)]
        announcement: Event | None = GraphChanged(rewritten) if rewritten else None
        if old.manifest is not new.manifest or tests_changed:
            announcement = NotebookChanged()
        if rewritten or old.manifest is not new.manifest:
            was_active = {cell.id for cell in old.cells if cell.active}
            arrived = (cell.id for cell in new.cells if cell.active and cell.id not in was_active)
            self._session.emit(SavedOutside([*rewritten, *arrived]))
        self._session.adopt(new, announcement)
        if old.manifest.secret_manager != new.manifest.secret_manager:
            self._session.secret_sync.follow_manifest()

    def _keep(self, cell_id: str, file: str, text: str, reason: str) -> None:
        if text and not self._session.options.holds.forbids_writes(self._session.path):
            with suppress(NotebookError):  # A read-only folder must still reload.
                self.history.keep(cell_id, file, text, reason)


def _rewritten(old: Notebook, new: Notebook) -> list[Cell]:
    return [c for c in new.cells if c.id in old.positions and old.cell(c.id).source != c.source]
