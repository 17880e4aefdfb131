"""What a session notes in `.strata/runtime.json`, written a moment later and all at once."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING, Any

from strata.notebook.errors import NotebookError
from strata.notebook.files import RuntimeState

if TYPE_CHECKING:
    from strata.session.session import Session

log = logging.getLogger(__name__)

_DELAY_SECONDS = 1.0


class Memory:
    """Tables of notes. Only changed entries are written, so two sessions keep each other's."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._file = RuntimeState(session.path)
        self._tables = self._read()
        self._unsaved: dict[str, dict[str, Any]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def recall(self, table: str, key: str) -> Any:
        """None if there is no such note. Anyone may have edited the file, so check the type."""
        return self._tables[table].get(key) if table in self._tables else None

    def table(self, table: str) -> dict[str, Any]:
        return dict(self._tables.get(table, {}))

    def note(self, table: str, key: str, value: Any) -> None:
        if self.recall(table, key) != value:
            self._tables.setdefault(table, {})[key] = value
            self._unsaved.setdefault(table, {})[key] = value
            self._timer = self._timer or self._schedule()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._unsaved:
            return
        if self._session.options.holds.forbids_writes(self._session.path):
            self._timer = None if self._session.closed else self._schedule()
            return
        unsaved, self._unsaved, saved = self._unsaved, {}, self._read()
        try:
            self._file.update(**{name: saved.get(name, {}) | unsaved[name] for name in unsaved})
        except NotebookError as error:  # A read-only or deleted folder costs only these notes.
            log.warning("cannot save runtime.json", extra={"reason": error.message})

    def _read(self) -> dict[str, dict[str, Any]]:
        return {name: table for name, table in self._file.read().items() if isinstance(table, dict)}

    def _schedule(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_DELAY_SECONDS, self.flush)
