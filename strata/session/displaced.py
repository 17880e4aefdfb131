"""The end of a save: its new file goes to the disk, and the old one is watched for late writes.

An editor that saves in place opens the file, then writes. If our save comes between the two, its
text goes into a file that has no name any more. So we hold on to each replaced file for a while.
"""

from __future__ import annotations

import asyncio
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from strata import system
from strata.notebook import files
from strata.notebook.document import Cell
from strata.notebook.errors import NotebookError
from strata.notebook.limits import MAX_FILE_BYTES

if TYPE_CHECKING:
    from strata.session.session import Session

_WRITEBACK_SECONDS = 0.02  # A run that follows the save need not wait for that.
_HOLD_SECONDS = 1.0
_MOST_HELD = 16


class _Held(NamedTuple):
    cell: Cell
    descriptor: int
    text: str
    timer: asyncio.TimerHandle


class Displaced:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._held: deque[_Held] = deque()
        self._unwritten: set[str] = set()

    def hold(self, cell: Cell, path: Path) -> None:
        if len(self._held) >= _MOST_HELD:
            self._release()
        with suppress(OSError):
            descriptor = os.open(path, system.READ | system.NO_FOLLOW)
            timer = asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release)
            self._held.append(_Held(cell, descriptor, _text(descriptor), timer))

    def write_back_soon(self, cell: Cell) -> None:
        if not self._unwritten:
            asyncio.get_running_loop().call_later(_WRITEBACK_SECONDS, self._write_back)
        self._unwritten.add(cell.file)

    def _write_back(self) -> None:
        while self._unwritten:
            system.start_writeback(self._session.path / files.CELLS / self._unwritten.pop())

    async def close(self) -> None:
        self._write_back()
        while self._held:
            self._release()

    def _release(self) -> None:
        cell, descriptor, before, timer = self._held.popleft()
        timer.cancel()
        with suppress(NotebookError):
            if (text := _text(descriptor)) not in ("", before):
                self._session.disk.history.keep(cell.id, cell.file, text, "external")
        os.close(descriptor)


def _text(descriptor: int) -> str:
    with suppress(OSError):
        raw = system.read_at(descriptor, min(os.fstat(descriptor).st_size, MAX_FILE_BYTES), 0)
        return files.normalize(raw.decode(errors="backslashreplace"))
    return ""
