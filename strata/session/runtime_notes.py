"""What a session remembers about a notebook, apart from its results."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from typing import Any

from strata.notebook.errors import LockHeld, NotebookError
from strata.notebook.files import inode_of
from strata.notebook.locations import make_runtime_folder, state_folder
from strata.notebook.runtime_state import RuntimeState
from strata.session.holds import QuiesceHolds
from strata.session.open_document import OpenDocument

log = logging.getLogger(__name__)

_NOTES_DELAY_SECONDS = 1.0
_NOTES_LOCK_SECONDS = 0.03  # The event loop waits this long for them, once, as a session closes.


class RuntimeNotes:
    """The tables of `.strata/runtime.json`, written together a moment after they change.

    Only changed entries are written, so two sessions on one folder keep each other's.
    """

    def __init__(self, document: OpenDocument, holds: QuiesceHolds) -> None:
        self._document, self._holds = document, holds
        self._file, self._folder = RuntimeState(document.path), state_folder(document.path)
        self._tables = self._read()
        self._has_run = False
        self._unsaved: dict[str, dict[str, Any]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def get(self, table: str, key: str) -> Any:
        """None if there is no such note. Anyone may have edited the file, so check the type."""
        return self._tables[table].get(key) if table in self._tables else None

    def table(self, table: str) -> dict[str, Any]:
        return dict(self._tables.get(table, {}))

    def set(self, table: str, key: str, value: Any) -> None:
        if self.get(table, key) != value:
            self._tables.setdefault(table, {})[key] = value
            if value is None:
                del self._tables[table][key]
            self._unsaved.setdefault(table, {})[key] = value
            self._timer = self._timer or self._flush_later()

    def forget_cell(self, cell_id: str) -> None:
        """Its other notes, such as its controls' values, stay in case it is restored."""
        for table in ("provenance", "updated_by"):
            self.set(table, cell_id, None)

    def note_run_here(self) -> None:
        if not self._has_run:
            with suppress(OSError, NotebookError):  # The run's result may not be stored yet.
                make_runtime_folder(self._document.path)
        self._has_run = True
        if self.get("ran", "in") != (identity := self._folder_identity()):
            self.set("ran", "in", identity)
            # After the cell's answer, but before an export from another process can follow it.
            asyncio.get_running_loop().call_soon(self.flush)

    def has_run_here(self) -> bool:
        """Whether any session has run a cell in this very copy of the notebook."""
        return self._has_run or self._read().get("ran", {}).get("in") == self._folder_identity()

    def _folder_identity(self) -> str:
        """The state folder's inode. A copy has another, which its sender cannot predict."""
        return str(inode_of(self._folder))

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._unsaved:
            return
        if self._holds.forbids_writes(self._document.path):
            self._timer = None if self._document.closed else self._flush_later()
            return
        unsaved, self._unsaved, saved = self._unsaved, {}, self._read()
        merged = {name: saved.get(name, {}) | unsaved[name] for name in unsaved}
        tables = {n: {k: v for k, v in each.items() if v is not None} for n, each in merged.items()}
        try:
            self._file.update(_NOTES_LOCK_SECONDS if self._document.closed else 0, **tables)
        except LockHeld:
            self._unsaved = unsaved
            self._timer = None if self._document.closed else self._flush_later()
        except NotebookError as error:  # A read-only or deleted folder costs only these notes.
            log.warning("cannot save runtime.json", extra={"reason": error.message})

    def _read(self) -> dict[str, dict[str, Any]]:
        return {name: table for name, table in self._file.read().items() if isinstance(table, dict)}

    def _flush_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_NOTES_DELAY_SECONDS, self.flush)
