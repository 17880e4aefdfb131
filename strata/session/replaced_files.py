"""Catching what another editor writes to a file just after a save has replaced it."""

from __future__ import annotations

import asyncio
import os
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from strata import system
from strata.notebook import atomic
from strata.notebook.document import Cell
from strata.notebook.editor import NotebookEditor
from strata.notebook.limits import MAX_IPYNB_BYTES

_HOLD_SECONDS = 1.0
MAX_HELD = 16
_SMALL_BYTES = 2**20


class _ReplacedFile(NamedTuple):
    """An open descriptor of a replaced file, and the state that the file had then."""

    cell: Cell
    descriptor: int
    state: object
    timer: asyncio.TimerHandle


class ReplacedFileGuard:
    """A guard that keeps each file that a save replaced open, to catch late writes to it.

    An editor that saves in place opens the file, then writes. If our save comes between the two,
    its text goes into a file that no longer has a name. That text is put in the history.
    """

    def __init__(self, editor: NotebookEditor) -> None:
        self._editor = editor
        self._held: deque[_ReplacedFile] = deque()

    def guard_for(self, cell: Cell) -> atomic.OnDisplaced:
        """The result may be called from any thread."""
        loop, thread = asyncio.get_running_loop(), threading.get_ident()

        def guard(path: Path) -> None:
            with suppress(OSError):
                descriptor = os.open(path, system.READ | system.NO_FOLLOW)
                hold = partial(self._hold, cell, descriptor, _state_of(descriptor))
                if threading.get_ident() == thread:
                    hold()
                else:
                    loop.call_soon_threadsafe(hold)

        return guard

    def _hold(self, cell: Cell, descriptor: int, state: object) -> None:
        self.release(keep=2 * MAX_HELD)  # Should saves give the event loop no turn.
        timer = asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release)
        self._held.append(_ReplacedFile(cell, descriptor, state, timer))

    def release(self, keep: int = 0) -> None:
        """Closing a file that has no name deletes it, which takes longer than a save."""
        while len(self._held) > keep:
            self._release()

    def _release(self) -> None:
        cell, descriptor, before, timer = self._held.popleft()
        timer.cancel()
        if _state_of(descriptor) != before and (raw := _read(descriptor, MAX_IPYNB_BYTES)):
            self._editor.keep_displaced(cell, raw)
        os.close(descriptor)


def _state_of(descriptor: int) -> object:
    """A small file can be written twice within one tick of the clock, so its content counts."""
    status = os.fstat(descriptor)
    if status.st_size > _SMALL_BYTES:
        return status.st_size, status.st_mtime_ns
    return _read(descriptor, _SMALL_BYTES)


def _read(descriptor: int, limit: int) -> bytes:
    with suppress(OSError):
        return system.read_at(descriptor, min(os.fstat(descriptor).st_size, limit), 0)
    return b""
