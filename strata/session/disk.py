"""Keeps a session and its folder in step. The files are the truth."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from strata.notebook.document import Notebook
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import NotebookError
from strata.notebook.history import SourceHistory
from strata.notebook.saving import Saved
from strata.session.events import DiagnosticsChanged, Event, GraphChanged, NotebookChanged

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

    def reload(self) -> NotebookError | None:
        """Decides by content, so our own writes do not echo."""
        if self._saving.locked():
            return self.fault  # The files are mid-change, and the save ends by reading them.
        return self._take_up(self._announce_outside_edit)

    def check_writable(self) -> None:
        self._session.check_open()
        self._session.options.holds.check_writable(self._session.path)

    async def save(
        self, edit: Callable[[NotebookEditor], Saved], announcement: Event | None = None
    ) -> Saved:
        """Make one structural edit on top of what is on disk now.

        It runs in a thread, since rewriting a long manifest with its comments takes a while.
        """
        async with self._saving:
            self.check_writable()
            if fault := self._take_up(self._announce_outside_edit):
                raise fault
            saved = await asyncio.to_thread(edit, self.editor)
            self._session.check_open()
            self._session.secrets.remember(saved.blanked)
            if fault := self._take_up(lambda old, new: announcement):
                raise fault
        self._session.share_secrets()
        return saved

    async def settle(self) -> None:
        """Wait for the saves in progress."""
        async with self._saving:
            pass

    def _take_up(
        self, announce: Callable[[Notebook, Notebook], Event | None]
    ) -> NotebookError | None:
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
                session.adopt(notebook, announce(session.notebook, notebook))
        if before != (str(self.fault), self.unlisted_files):
            session.emit(DiagnosticsChanged())
        return self.fault

    def _announce_outside_edit(self, old: Notebook, new: Notebook) -> Event | None:
        sources = {cell.id: cell.source for cell in new.cells}
        replaced = [cell for cell in old.cells if sources.get(cell.id) != cell.source]
        if not self._session.options.holds.forbids_writes(new.path):
            with suppress(NotebookError):  # A read-only folder must still reload.
                for cell in replaced:
                    if cell.source:
                        self.history.keep(cell.id, cell.file, cell.source, "reload")
        if old.manifest is not new.manifest or any(
            before.test_source != after.test_source
            for before, after in zip(old.cells, new.cells, strict=True)
        ):
            return NotebookChanged()
        return GraphChanged([cell.id for cell in replaced]) if replaced else None
