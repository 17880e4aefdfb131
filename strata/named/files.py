"""The files of named results, in a folder or an object store. A file is never changed."""

from __future__ import annotations

import errno
import io
import os
import shutil
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from strata import system
from strata.cache.bucket import Bucket, BucketError, MissingFileError, tenant_folder
from strata.named.location import VARIABLE, StoreLocation
from strata.notebook import atomic, locking
from strata.notebook.errors import NotebookError
from strata_kernel.common.blobs import PIECE_BYTES

_FOLDER = "named"
_PROBE = "conditional-write-check"
_HAVE_CONDITIONAL_WRITES = {"s3", "gs", "gcs", "abfs", "az"}
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_LOCK_SECONDS = 30


class StoreError(NotebookError):
    """A store of named results that cannot be reached, or that is damaged or too new."""


class Files(Protocol):
    """One tenant's files. Methods block, and raise `StoreError` or, if it is so, FileNotFoundError.

    A file that is written appears whole or not at all, and is safe when the call returns.
    """

    def list(self, folder: str) -> dict[str, Hashable]:
        """Each entry's name, and something that differs if it was replaced. Empty if missing."""

    def read_all(self, names: Iterable[str]) -> Iterable[bytes]: ...

    def open(self, name: str) -> Iterator[bytes]:
        """A file in pieces."""

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """For a name that no other writer can choose."""

    def create(self, name: str, content: bytes) -> bool:
        """False if it exists. Of several writers at once, exactly one succeeds."""

    def remove(self, folder: str) -> None: ...


def files_at(location: StoreLocation) -> Files:
    return FolderFiles(location) if location.is_folder else BucketFiles(location)


class FolderFiles:
    """Files in a folder. They and their folders are synced to the disk."""

    def __init__(self, location: StoreLocation) -> None:
        self._top, self._is_private = Path(location.url), location.is_private
        self._root = self._top / tenant_folder(location.tenant) / _FOLDER

    def list(self, folder: str) -> dict[str, Hashable]:
        found: dict[str, Hashable] = {}
        with _reported(), suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Another writer's draft.
                    status = entry.stat()
                    found[entry.name] = status.st_ino, status.st_size, status.st_mtime_ns
        return found

    def read_all(self, names: Iterable[str]) -> Iterable[bytes]:
        with _reported():
            return [(self._root / name).read_bytes() for name in names]

    def open(self, name: str) -> Iterator[bytes]:
        with _reported(), (self._root / name).open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                yield piece

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        with self._staged(path := self._root / name, pieces) as draft:
            draft.rename(path)

    def create(self, name: str, content: bytes) -> bool:
        with self._staged(path := self._root / name, [content]) as draft:
            try:
                os.link(draft, path)  # Unlike a rename it fails if the name is taken, even on NFS.
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS:
                    raise
                with locking.locked(path.parent, _LOCK_SECONDS):
                    if path.exists():
                        return False
                    draft.rename(path)
        return True

    def remove(self, folder: str) -> None:
        with _reported(), suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    @contextmanager
    def _staged(self, path: Path, pieces: Iterable[bytes]) -> Iterator[Path]:
        with _reported(is_write=True):
            self._make_folder(path.parent)
            with atomic.staged(path, pieces, durable=True) as draft:
                yield draft
            _sync_folder(path.parent)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(
                0o700 if self._is_private and folder == self._top else 0o777, exist_ok=True
            )
            _sync_folder(folder.parent)


class BucketFiles(Bucket):
    """Files in an object store, where conditional writes settle which writer came first."""

    def __init__(self, location: StoreLocation) -> None:
        super().__init__(location.url, location.tenant, _FOLDER)
        self._protocol = location.url.partition("://")[0]
        self._is_checked = False

    def list(self, folder: str) -> dict[str, Hashable]:
        with suppress(FileNotFoundError), _reported(), self._locate(folder) as (fs, path):
            entries = {each["name"].rstrip("/"): each for each in fs.ls(path, detail=True)}
            return {name.rpartition("/")[2]: _stamp(each) for name, each in entries.items()}
        return {}

    def read_all(self, names: Iterable[str]) -> Iterable[bytes]:
        with _reported(), self._locate("") as (fs, root):
            paths = [root + name for name in names]
            unbounded = [None] * len(paths)
            contents = fs.cat_ranges(paths, unbounded, unbounded) if paths else []  # All at once.
            for each in contents:
                if isinstance(each, Exception):
                    raise each
            return contents

    def open(self, name: str) -> Iterator[bytes]:
        with _reported():
            yield from self.pieces(name)

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        self._check_conditional_writes()
        with _reported(is_write=True):
            self.upload(name, io.BufferedReader(PieceReader(pieces)))

    def create(self, name: str, content: bytes) -> bool:
        self._check_conditional_writes()
        return self._create(name, content)

    def remove(self, folder: str) -> None:
        with suppress(FileNotFoundError), _reported(), self._locate(folder) as (fs, path):
            fs.rm(path, recursive=True)

    def _create(self, name: str, content: bytes) -> bool:
        with _reported(is_write=True), self._locate(name) as (fs, path):
            try:
                fs.pipe_file(path, content, mode="create")
            except Exception:  # Each store has its own errors for a condition that failed.
                if not fs.isfile(path):
                    raise
                return False
        return True

    def _check_conditional_writes(self) -> None:
        """Some stores take the condition and ignore it, so that one writer would undo another."""
        if self._is_checked:
            return
        is_known = self._protocol in _HAVE_CONDITIONAL_WRITES
        if not is_known or (self._create(_PROBE, b"1") and self._create(_PROBE, b"2")):
            raise StoreError(
                f"this {self._protocol}:// store has no conditional writes, so two saves at once "
                f"could lose one. Set {VARIABLE} to a folder, or to a store that has them"
            )
        self._is_checked = True


class PieceReader(io.RawIOBase):
    """A readable file over an iterable of bytes."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _stamp(info: dict[str, Any]) -> Hashable:
    return info.get("size"), str(info.get("ETag") or info.get("etag") or info.get("mtime"))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, system.FOLDER)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _reported(is_write: bool = False) -> Iterator[None]:
    """Raise failures as `StoreError`. A read of a missing file raises FileNotFoundError."""
    try:
        yield
    except (OSError, BucketError) as error:
        if isinstance(error, FileNotFoundError | MissingFileError) and not is_write:
            raise FileNotFoundError(str(error)) from None
        raise StoreError(f"the store of named results cannot be used: {error}") from error
