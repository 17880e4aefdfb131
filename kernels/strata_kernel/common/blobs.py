"""A folder of immutable files named by the hash of their content."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO
from weakref import WeakKeyDictionary

import xxhash

Bytes = bytes | bytearray | memoryview

# Smaller blobs are read instead. A mapping holds a descriptor and is checked before each cell, and
# one value, such as a random forest, can have thousands of blobs.
_FEWEST_MAPPED_BYTES = 1 << 20
_mapped: WeakKeyDictionary[mmap.mmap, tuple[Path, os.stat_result]] = WeakKeyDictionary()
PIECE_BYTES = 4 << 20  # Blobs travel between machines in pieces of this size.


class DamagedBlobError(OSError):
    """A blob's content does not match its name."""


def hash_bytes(*chunks: Bytes) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def damaged_while_mapped() -> bool:
    """Whether a mapped blob's file was overwritten, which changes the value loaded from it."""
    for mapping, (path, then) in list(_mapped.items()):
        try:
            now = os.stat(path)
            if now.st_ino == then.st_ino and now.st_ctime_ns != then.st_ctime_ns:
                Blobs(path.parent).map(path.name)  # Verify it: storing it again also touches it.
                _mapped[mapping] = path, now
        except DamagedBlobError:
            return True
        except OSError:  # Deleting it does no harm.
            continue
    return False


class Blobs:
    """The blob store. Several processes may share it, and its folder may be deleted at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str) -> Path:
        if not name.isalnum():
            raise FileNotFoundError(f"no blob {name!r}")
        return self.folder / name

    def put(self, content: Bytes) -> str:
        return self.put_hashed(hash_bytes(content), [content])

    def put_hashed(self, name: str, chunks: Sequence[Bytes]) -> str:
        """Store chunks whose joint hash the caller already has."""
        target = self.path(name)
        with contextlib.suppress(FileNotFoundError):
            if target.stat().st_size == sum(memoryview(chunk).nbytes for chunk in chunks):
                os.utime(target)  # Eviction spares new blobs, whose trace may not be stored yet.
                return name
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{name}.{os.getpid()}.{threading.get_ident()}"
        try:
            with draft.open("wb") as file:
                file.writelines(chunks)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        return name

    def read(self, name: str) -> bytes:
        content = self.path(name).read_bytes()
        self._verify(name, content)
        return content

    def map(self, name: str) -> memoryview:
        """The blob as writable memory. Writes to it never reach the file."""
        with self.path(name).open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size < _FEWEST_MAPPED_BYTES:
                content = memoryview(bytearray(status.st_size))
                file.readinto(content)
            else:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                _mapped[mapping], content = (self.path(name), status), memoryview(mapping)
        self._verify(name, content)
        return content

    def open(self, name: str) -> BinaryIO:
        """Open a regular file only: a cell could have put a link or a pipe in the folder."""
        file = os.fdopen(
            os.open(self.path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"
        )
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise FileNotFoundError(f"no blob {name!r}")
        return file

    def read_piece(self, name: str, offset: int) -> bytes:
        """A piece that is shorter than `PIECE_BYTES` is the last."""
        with self.open(name) as file:
            file.seek(offset)
            return file.read(PIECE_BYTES)

    def missing(self, names: list[str]) -> list[str]:
        """The blobs that are absent. The rest are touched, so that eviction spares them."""
        absent = []
        for name in names:
            try:
                os.utime(self.path(name), follow_symlinks=False)
            except OSError:
                absent.append(name)
        return absent

    def _verify(self, name: str, content: Bytes) -> None:
        if hash_bytes(content) != name:
            self.path(name).unlink(missing_ok=True)
            raise DamagedBlobError(f"blob {name} is damaged")


class IncomingBlob:
    """A blob that is being received in pieces. It is stored only if its hash matches its name."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self._target, self._hasher = blobs.path(name), xxhash.xxh3_128()
        blobs.folder.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=blobs.folder, prefix=f"{name}.")
        self._file, self._draft = os.fdopen(descriptor, "wb"), Path(draft)
        os.fchmod(descriptor, 0o644)  # Kernels may run as another user.

    def __enter__(self) -> IncomingBlob:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, piece: bytes) -> None:
        self._hasher.update(piece)
        self._file.write(piece)

    def finish(self) -> None:
        self._file.close()
        if self._hasher.hexdigest() != self._target.name:
            raise DamagedBlobError(f"blob {self._target.name} arrived damaged")
        self._draft.replace(self._target)

    def close(self) -> None:
        self._draft.unlink(missing_ok=True)
        self._file.close()
