"""Drafts of the blobs that are being written in the background, and waiting for them.

A draft is a file beside its blob, which its writer keeps locked until it has renamed it. A lock
ends with its process, so any process can tell whether a blob is on its way, even after a crash.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_SUFFIX = ".draft"
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK  # A cell could have put a link or a pipe in the folder.
_POLL_SECONDS = 0.005
_STALLED_SECONDS = 30


class Draft:
    """A blob's locked draft, with its disk space reserved. Making one may raise OSError."""

    def __init__(self, blob: Path, size: int) -> None:
        from strata_kernel import system

        self.blob, self._path, self._began = blob, _draft_of(blob), time.time_ns()
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | _SAFELY, 0o666)
        self.file = os.fdopen(descriptor, "wb")
        if not (system.try_write_lock(descriptor) and self.is_in_place()):
            self.file.close()
            raise BlockingIOError(errno.EAGAIN, f"{blob.name} is being written")
        try:
            self.file.truncate()  # A writer that crashed may have left it.
            system.reserve_space(descriptor, size)
        except OSError:
            self.close()
            raise

    def finish(self) -> None:
        self.file.flush()
        # Eviction spares a blob that is newer than its trace, as one that was stored again.
        os.utime(self.file.fileno(), ns=(self._began, self._began))
        if self.is_in_place():
            self._path.replace(self.blob)

    def close(self) -> None:
        with suppress(OSError):
            if self.is_in_place():
                self._path.unlink()
        with suppress(OSError):
            self.file.close()

    def is_in_place(self) -> bool:
        """False once it is renamed, or if the store was cleared."""
        with suppress(OSError):
            return os.path.samestat(self._path.lstat(), os.fstat(self.file.fileno()))
        return False


def size_to_come(blob: Path) -> int | None:
    """The size that a blob will have, if it is being written."""
    with suppress(OSError):
        descriptor = os.open(_draft_of(blob), os.O_RDONLY | _SAFELY)
        try:
            from strata_kernel import system  # Not at the top: a cached run has no need of it.

            if system.is_write_locked(descriptor):
                return os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)
    return None


def in_folder(folder: Path) -> list[Path]:
    """The blobs that have a draft, even an abandoned one."""
    with suppress(OSError):
        return [folder / n.removesuffix(_SUFFIX) for n in os.listdir(folder) if n.endswith(_SUFFIX)]
    return []


def wait_for(blobs: Iterable[Path]) -> None:
    """Block until each is written or given up, or until nothing in its folder makes progress."""
    seen, deadline = None, time.monotonic() + _STALLED_SECONDS
    for blob in blobs:
        while size_to_come(blob) is not None:
            if time.monotonic() > deadline:
                if seen == (seen := _progress(blob.parent)):
                    return
                deadline = time.monotonic() + _STALLED_SECONDS
            time.sleep(_POLL_SECONDS)


def _progress(folder: Path) -> dict[Path, int]:
    times = {}
    for blob in in_folder(folder):
        with suppress(OSError):
            times[blob] = _draft_of(blob).lstat().st_mtime_ns
    return times


def _draft_of(blob: Path) -> Path:
    return blob.with_name(blob.name + _SUFFIX)
