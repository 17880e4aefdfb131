"""A folder of immutable files named by the hash of their content."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import xxhash

Bytes = bytes | bytearray | memoryview

# Smaller blobs are read instead. A mapping holds a descriptor and is checked before each cell, and
# one value, such as a random forest, can have thousands of blobs.
_FEWEST_MAPPED_BYTES = 1 << 20
_mapped: WeakKeyDictionary[mmap.mmap, tuple[Path, os.stat_result]] = WeakKeyDictionary()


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

    def _verify(self, name: str, content: Bytes) -> None:
        if hash_bytes(content) != name:
            self.path(name).unlink(missing_ok=True)
            raise DamagedBlobError(f"blob {name} is damaged")
