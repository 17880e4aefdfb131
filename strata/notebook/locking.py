"""The locks that keep two writers out of one notebook or folder."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from strata import system
from strata.notebook.errors import LockHeld, NotANotebook
from strata.notebook.files import reporting
from strata.notebook.locations import (
    is_single_file,
    make_runtime_folder,
)


@contextmanager
def locked(folder: Path, timeout: float = 2) -> Iterator[None]:
    """Keep other threads and processes out. The lock is on the folder, so it leaves no file.

    Any program can take it, a cell included, so the wait ends after `timeout` seconds.
    """
    try:
        descriptor = os.open(folder, system.FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        raise NotANotebook("no such folder", folder) from None
    try:
        with suppress(OSError):  # Some network file systems have no locks; writes stay atomic.
            _acquire(descriptor, folder, time.monotonic() + timeout)
        yield
    finally:
        with suppress(OSError):  # A process forked meanwhile shares the lock, so closing won't do.
            system.lock(descriptor, system.UNLOCK)
        os.close(descriptor)


def locked_notebook(notebook: Path, timeout: float = 2) -> AbstractContextManager[None]:
    """The lock of a notebook's writers. A file's is not on its folder, which others share."""
    if not is_single_file(notebook):
        return locked(notebook, timeout)
    if not notebook.exists():
        raise NotANotebook("no such file", notebook)
    with reporting("save", notebook):
        return locked(make_runtime_folder(notebook, "lock"), timeout)


def _acquire(descriptor: int, folder: Path, deadline: float) -> None:
    while True:
        with suppress(BlockingIOError):
            return system.lock(descriptor, system.EXCLUSIVE)
        if time.monotonic() >= deadline:
            raise LockHeld("another program holds this folder's lock; try again", folder)
        time.sleep(0.002)
