"""A folder of immutable files named by the hash of their content."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import stat
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol
from weakref import WeakKeyDictionary

import xxhash

from strata_kernel.common import drafts
from strata_kernel.common.floor import FreeSpace
from strata_kernel.common.pieces import hash_pieces, pieces_of

Bytes = bytes | bytearray | memoryview

# Smaller blobs are read instead. A mapping holds a descriptor and is checked before each cell, and
# one value, such as a random forest, can have thousands of blobs.
_FEWEST_MAPPED_BYTES = 1 << 20
_mapped: WeakKeyDictionary[mmap.mmap, tuple[Path, os.stat_result]] = WeakKeyDictionary()
_SMALL_BYTES = 1 << 20  # A smaller value may use the floor, so that most cells go on being cached.
_HASHED_BYTES = 1 << 18
PIECE_BYTES = 4 << 20  # Blobs travel between machines in pieces of this size.


class BackgroundWriter(Protocol):
    """What writes blobs after their cell."""

    def write(
        self, folder: Path, contents: Mapping[str, Sequence[Bytes]], seconds_to_remake: float
    ) -> Collection[str]:
        """Returns the blobs that it took. The caller must write the others."""

    def has_frozen(self, blob: Path) -> bool:
        """Whether it took that blob from memory that no cell can change."""


class DamagedBlobError(OSError):
    """A blob's content does not match its name."""


def hash_bytes(*chunks: Bytes) -> str:
    return hash_pieces(chunks)


def size_of(chunks: Iterable[Bytes]) -> int:
    return sum(memoryview(chunk).nbytes for chunk in chunks)


def is_mapped_blob(memory: object) -> bool:
    mapping = memory.obj if type(memory) is memoryview else memory
    return type(mapping) is mmap.mmap and mapping in _mapped


def damaged_while_mapped(status_of: Callable[[str], os.stat_result] = os.stat) -> bool:
    """Whether a mapped blob's file was overwritten, which changes the value loaded from it."""
    for mapping, (path, then) in list(_mapped.items()):
        try:
            now = status_of(str(path))
            if now.st_ino == then.st_ino and now.st_ctime_ns != then.st_ctime_ns:
                Blobs(path.parent).map(path.name)  # Verify it: storing it again also touches it.
                _mapped[mapping] = path, now
        except DamagedBlobError:
            return True
        except OSError:  # Deleting it does no harm.
            continue
    return False


class Blobs:
    """The blob store. Several processes may share it, and its folder may be deleted at any time.

    A blob that is being written in the background counts as present, and reading it waits for it.
    """

    def __init__(self, folder: Path, floor: int | None = None) -> None:
        self.folder, self.floor = folder, floor  # See `FreeSpace`.
        self.may_use_floor = False  # What is being stored cannot be made again.
        # Asked to evict, with the arguments of `has_room`.
        self.make_room: Callable[[int, bool], object] = lambda *_: None
        self.writer: BackgroundWriter | None = None

    def has_room(self, size: int, may_use_floor: bool) -> bool:
        space = FreeSpace.of(self.folder, self.floor)
        return space is None or not space.shortfall(size, may_use_floor)

    def require_room(self, size: int, may_use_floor: bool = False) -> None:
        """Have old results evicted if need be. Raises OSError if that is not enough."""
        may_use_floor |= self.may_use_floor or size < _SMALL_BYTES
        if not self.has_room(size, may_use_floor):
            self.make_room(size, may_use_floor)
            if not self.has_room(size, may_use_floor):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def path(self, name: str) -> Path:
        """Where a blob belongs. To read it, use `written`."""
        if not name.isalnum():
            raise FileNotFoundError(f"no blob {name!r}")
        return self.folder / name

    def written(self, name: str) -> Path:
        """A blob's path, once the blob is there or is known not to be coming. This blocks."""
        if not (path := self.path(name)).exists():
            drafts.wait_for([path])
        return path

    def wait(self) -> None:
        """Block until all that is now being written in the background has been."""
        drafts.wait_for(drafts.in_folder(self.folder))

    def size(self, name: str) -> int | None:
        """A blob's size, if it is there or on its way."""
        with contextlib.suppress(OSError):
            path = self.path(name)
            with contextlib.suppress(FileNotFoundError):
                return path.lstat().st_size
            return drafts.size_to_come(path) or path.lstat().st_size  # It may have just arrived.
        return None

    def put(self, content: Bytes) -> str:
        self.put_all({(name := hash_bytes(content)): [content]})
        return name

    def put_all(
        self, contents: Mapping[str, Sequence[Bytes]], seconds_to_remake: float = math.inf
    ) -> None:
        """Store one value's blobs, each given by its hash and chunks, if there is room for all.

        Give `seconds_to_remake` only if the chunks stay in place, and losing them costs no more.
        """
        if new := {n: chunks for n, chunks in contents.items() if self._lacks(n, size_of(chunks))}:
            self.require_room(sum(map(size_of, new.values())))
            later = self.writer.write(self.folder, new, seconds_to_remake) if self.writer else ()
            for name in new.keys() - later:
                self._write(name, new[name])

    def receive(self, name: str, pieces: Iterable[bytes]) -> None:
        """Store a blob that comes from elsewhere. Raises `DamagedBlobError` if it is another."""
        with IncomingBlob(self, name) as incoming:
            for piece in pieces:
                incoming.write(piece)
            incoming.finish()

    def _lacks(self, name: str, size: int) -> bool:
        """Being on its way is not enough if it may be given up, as another kernel's may."""
        if self._touch(name) != size:
            return True
        path = self.path(name)
        return not ((self.writer and self.writer.has_frozen(path)) or path.exists())

    def _touch(self, name: str) -> int | None:
        """A blob's size, if it is there. Eviction spares it, as its trace may not be stored yet."""
        with contextlib.suppress(OSError):  # The disk may be read-only.
            os.utime(self.path(name), follow_symlinks=False)
        return self.size(name)

    def _write(self, name: str, chunks: Sequence[Bytes]) -> None:
        target = self.path(name)
        if not self.folder.is_dir():  # In a kernel, each call waits for the supervisor.
            self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{name}.{os.getpid()}.{threading.get_ident()}"
        try:
            with draft.open("wb") as file:
                file.writelines(chunks)
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def read(self, name: str) -> bytes:
        content = self.written(name).read_bytes()
        self._verify(name, hash_bytes(content))
        return content

    def stream(self, name: str) -> BinaryIO:
        """The blob as a file that has been checked, so that none of it need be in memory."""
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self.written(name).open("rb"))
            self._verify(name, hash_pieces(pieces_of(file, _HASHED_BYTES)))
            file.seek(0)
            stack.pop_all()
        return file

    def join(self, names: Sequence[str]) -> memoryview:
        """The blobs end to end, as writable memory."""
        if len(names) == 1:
            return self.map(names[0])
        sizes = [self.written(name).stat().st_size for name in names]
        mapping = mmap.mmap(-1, sum(sizes), access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # As NumPy does, to save page faults.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        rest = memoryview(mapping)
        for name, size in zip(names, sizes, strict=True):
            part, rest = rest[:size], rest[size:]
            with self.path(name).open("rb") as file:
                file.readinto(part)
            self._verify(name, hash_bytes(part))
        return memoryview(mapping)

    def map(self, name: str) -> memoryview:
        """The blob as writable memory. Writes to it never reach the file."""
        with self.written(name).open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size < _FEWEST_MAPPED_BYTES:
                content = memoryview(bytearray(status.st_size))
                file.readinto(content)
            else:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                _mapped[mapping], content = (self.path(name), status), memoryview(mapping)
        self._verify(name, hash_bytes(content))
        return content

    def open(self, name: str) -> BinaryIO:
        """Open a regular file only: a cell could have put a link or a pipe in the folder."""
        file = os.fdopen(
            os.open(self.written(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb"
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
        return [name for name in names if self._touch(name) is None]

    def _verify(self, name: str, found: str) -> None:
        if found != name:
            with contextlib.suppress(OSError):
                self.path(name).unlink()
            raise DamagedBlobError(f"blob {name} is damaged")


class IncomingBlob:
    """A blob that is being received in pieces. It is stored only if its hash matches its name."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self._blobs = blobs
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
        self._blobs.require_room(len(piece), may_use_floor=True)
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
