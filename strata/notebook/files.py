"""Text files as people save them, and the careful ways to replace one."""

from __future__ import annotations

import codecs
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from strata.notebook.errors import InvalidEdit, NotANotebook, NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES

MANIFEST = "notebook.toml"
CELLS = "cells"
RUNTIME = ".strata"
TEMPORARY_SUFFIX = ".strata-tmp"

_MARKERS = tuple(re.compile(rf"^{m}", re.MULTILINE) for m in ("<{7} ", "={7}$", ">{7} "))


@dataclass(frozen=True, slots=True)
class TextStyle:
    """What decoding takes out of a file, and a save puts back."""

    bom: bool = False
    newline: str = "\n"

    @classmethod
    def of(cls, raw: bytes) -> TextStyle:
        mostly_crlf = 2 * raw.count(b"\r\n") > raw.count(b"\n")
        return cls(raw.startswith(codecs.BOM_UTF8), "\r\n" if mostly_crlf else "\n")

    def encode(self, text: str) -> bytes:
        try:
            return text.replace("\n", self.newline).encode("utf-8-sig" if self.bom else "utf-8")
        except UnicodeEncodeError:
            raise InvalidEdit("the text holds a character that is not valid Unicode") from None


def normalize(text: str) -> str:
    """`text` as it will read back from a file: LF line ends and no BOM."""
    text = text.lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def decode(raw: bytes, path: Path | str) -> str:
    try:
        return normalize(raw.decode())
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise NotebookError("this is not UTF-8 text; save it as UTF-8", path, line) from None


def read_bytes(path: Path | str, flags: int = 0) -> bytes:
    """A regular file's content. It never waits on a pipe, or reads past the size limit."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise NotebookError("this is not a regular file", path)
        if status.st_size > MAX_FILE_BYTES:
            raise TooLarge(f"this file is over the limit of {MAX_FILE_BYTES >> 20} MiB", path)
        return os.read(descriptor, status.st_size + 4096)
    finally:
        os.close(descriptor)


def merge_conflict_line(text: str) -> int | None:
    """The line where git's conflict markers begin, if `text` has a whole set of them."""
    if "<<<<<<< " not in text:
        return None
    starts = [0]
    for marker in _MARKERS:
        if not (match := marker.search(text, starts[-1])):
            return None
        starts.append(match.start())
    return text.count("\n", 0, starts[1]) + 1


def inside(folder: Path, relative: str) -> Path:
    """The real path of `folder / relative`. Raises if `..` or a symlink leads out of `folder`.

    `folder` must itself be a real path.
    """
    real = Path(os.path.realpath(folder / relative))
    if not real.is_relative_to(folder):
        raise NotebookError("this path leads outside the notebook's folder", folder / relative)
    return real


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replace `path` in one step, keeping its permissions. `durable` waits for the disk."""
    with staged(path, content, durable=durable) as temporary:
        os.replace(temporary, path)


@contextmanager
def staged(path: Path, content: bytes, *, durable: bool = False) -> Iterator[Path]:
    """A hidden file beside `path`, with its permissions and `content`, removed afterwards."""
    temporary = path.with_name(f".{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield temporary
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other threads and processes out. The lock is on the folder, so it leaves no file."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        raise NotANotebook("no such folder", folder) from None
    try:
        with suppress(OSError):  # Some network file systems have no locks; writes stay atomic.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # A process forked meanwhile shares the lock, so closing won't do.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
