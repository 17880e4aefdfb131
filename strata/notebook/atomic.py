"""Replacing a file in one step, without losing what another program saves meanwhile."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from strata import system
from strata.notebook.files import read_bytes

TEMPORARY_SUFFIX = ".strata-tmp"
Content = bytes | Sequence[bytes]

OnDisplaced = Callable[[Path], None]
"""Called with a replaced file just before it is unlinked, when it can still be opened."""


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace `path` in one step, keeping its permissions. `durable` waits for the disk."""
    with staged(path, content, durable=durable) as temporary:
        system.start_writeback(temporary)
        os.replace(temporary, path)


def swap(path: Path, content: bytes, on_displaced: OnDisplaced | None = None) -> bytes:
    """Write `content` to `path`, and return the content that it replaced.

    An editor may save between our last read and the replacement. On Linux the two files are
    exchanged atomically, so that save is what we return. Elsewhere a tiny window remains.
    `system.start_writeback` is slow, so it is left to the caller.
    """
    with staged(path, content) as temporary:
        exchange = system.file_exchanger()
        for _ in range(2):  # An editor may rename the file away, then recreate it.
            if exchange and exchange(temporary, path):
                return _read_displaced(temporary, on_displaced)
            with suppress(OSError):
                os.link(temporary, path)  # Unlike a rename, this never replaces anything.
                return b""
        displaced = _read_displaced(path, on_displaced) if os.path.lexists(path) else b""
        os.replace(temporary, path)
        return displaced


def replace_unchanged(
    path: Path, content: Content, digest: str, scratch: Path, on_displaced: OnDisplaced | None
) -> bool:
    """Replace a file if it still has `digest`, and say whether it did.

    On Linux the two files are exchanged, and back again if the old one turns out to have changed,
    so even a program that is halfway through writing it loses nothing. The new file is prepared in
    `scratch` if it can be, so that no program that lists the file's folder sees it.
    """
    try:
        with staged(path, content, durable=True, folder=scratch) as temporary:
            exchange = system.file_exchanger()
            if exchange and exchange(temporary, path):
                if on_displaced:
                    on_displaced(temporary)
                return _digest_at(temporary) == digest or not exchange(temporary, path)
            if _digest_at(path) != digest:
                return False
            if on_displaced:
                on_displaced(path)
            os.replace(temporary, path)
            return True
    except OSError as error:
        if error.errno != errno.EXDEV or scratch == path.parent:
            raise
    return replace_unchanged(path, content, digest, path.parent, on_displaced)


def digest_of(chunks: Iterable[bytes]) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def _digest_at(path: Path) -> str | None:
    with suppress(OSError), open(os.open(path, system.READ | system.NO_FOLLOW), "rb") as file:
        return digest_of(iter(lambda: file.read(2**20), b""))
    return None


def _read_displaced(path: Path, on_displaced: OnDisplaced | None) -> bytes:
    if on_displaced:
        on_displaced(path)
    return read_bytes(path)


@contextmanager
def staged(
    path: Path,
    content: bytes | Iterable[bytes],
    *,
    durable: bool = False,
    folder: Path | None = None,
) -> Iterator[Path]:
    """A hidden file with `content` and the permissions of `path`, removed afterwards.

    It is beside `path`, or in `folder`.
    """
    temporary = (folder or path.parent) / f".{os.urandom(6).hex()}{TEMPORARY_SUFFIX}"
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                status = os.stat(path)
                os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
                system.copy_owner(file.fileno(), status)
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield temporary
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
