"""A notebook's files: where they are, and how to read, lock and replace them safely."""

from __future__ import annotations

import codecs
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata import system
from strata.notebook.errors import InvalidEdit, NotANotebook, NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES

MANIFEST = "notebook.toml"
CELLS = "cells"
RUNTIME = ".strata"
TEMPORARY_SUFFIX = ".strata-tmp"
_STATE_FILE = "runtime.json"

OnDisplaced = Callable[[Path], None]
"""Called with a replaced file just before it is unlinked, when it can still be opened."""

_CONFLICT_MARKERS = tuple(re.compile(rf"^{m}", re.MULTILINE) for m in ("<{7} ", "={7}$", ">{7} "))


class TextStyle(Struct, frozen=True):
    """A file's BOM and line ending, which reading strips and saving restores."""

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
    descriptor = os.open(path, system.READ | flags)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise NotebookError("this is not a regular file", path)
        if status.st_size > MAX_FILE_BYTES:
            raise TooLarge(f"this file is over the limit of {MAX_FILE_BYTES >> 20} MiB", path)
        return os.read(descriptor, status.st_size + 4096)
    finally:
        os.close(descriptor)


def read_manifest_bytes(folder: Path) -> bytes:
    path = os.path.join(folder, MANIFEST)
    try:
        is_link = os.path.islink(path)
        return read_bytes(inside(folder, MANIFEST) if is_link else path)
    except (FileNotFoundError, NotADirectoryError):
        raise NotANotebook(_why_no_notebook(folder), folder) from None
    except OSError as error:
        raise NotebookError(f"cannot read it: {error.strerror}", path) from None


def _why_no_notebook(path: Path) -> str:
    if path.is_dir():
        return f"not a notebook: it has no {MANIFEST}"
    if not path.exists():
        return "no such folder"
    if path.suffix.lower() == ".ipynb":
        return "not a notebook folder; make one from this file with `strata import`"
    return f"not a notebook: give the folder that holds {MANIFEST}"


def names_in(folder: Path | str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def merge_conflict_line(text: str) -> int | None:
    """The line where git's conflict markers begin, if `text` has a whole set of them."""
    if "<<<<<<< " not in text:
        return None
    starts = [0]
    for marker in _CONFLICT_MARKERS:
        if not (match := marker.search(text, starts[-1])):
            return None
        starts.append(match.start())
    return text.count("\n", 0, starts[1]) + 1


def inside(folder: Path, relative: str) -> Path:
    """The real path of `folder / relative`. Raises if `..` or a symlink leads out of `folder`.

    `folder` must itself be a real path.
    """
    real = os.path.realpath(os.path.join(folder, relative))  # pathlib would slow an edit by 10%.
    if not _is_within(real, str(folder)):
        raise NotebookError("this path leads outside the notebook's folder", folder / relative)
    return Path(real)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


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


def _read_displaced(path: Path, on_displaced: OnDisplaced | None) -> bytes:
    if on_displaced:
        on_displaced(path)
    return read_bytes(path)


@contextmanager
def staged(path: Path, content: bytes, *, durable: bool = False) -> Iterator[Path]:
    """A hidden file beside `path`, with its permissions and `content`, removed afterwards."""
    temporary = path.with_name(f".{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield temporary
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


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


def _acquire(descriptor: int, folder: Path, deadline: float) -> None:
    while True:
        with suppress(BlockingIOError):
            return system.lock(descriptor, system.EXCLUSIVE)
        if time.monotonic() > deadline:
            raise NotebookError("another program holds this folder's lock; try again", folder)
        time.sleep(0.002)


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into a `NotebookError` that names the action."""
    try:
        yield
    except OSError as error:
        raise NotebookError(f"cannot {action}: {error.strerror or error}", path) from error


def structural_path(folder: Path, relative: str) -> Path:
    """The real path for writing a user's file: in the notebook, and never in .strata/."""
    real = inside(folder, relative)
    if _is_within(str(real), os.path.join(folder, RUNTIME)):
        raise NotebookError(f"this path leads into {RUNTIME}/", folder / relative)
    return real


def runtime_path(folder: Path, relative: str) -> Path:
    """The real path of `relative` in .strata/. Raises if it leads anywhere else."""
    real = os.path.realpath(os.path.join(folder, RUNTIME, relative))
    if not _is_within(real, os.path.join(folder, RUNTIME)):
        raise NotebookError(f"this path leads outside {RUNTIME}/", folder / RUNTIME / relative)
    return Path(real)


def make_runtime_folder(folder: Path, relative: str = "") -> Path:
    """Make a folder in .strata/, without recreating a notebook that was moved or deleted."""
    path = runtime_path(folder, relative)
    (folder / RUNTIME).mkdir(exist_ok=True)
    path.mkdir(exist_ok=True)
    return path


def artifact_uri(artifact_id: str) -> str:
    """The URI of a stored value. Ids are digests of content, so each has only one version."""
    return f"strata://artifact/{artifact_id}@v=1"


class RuntimeState:
    """`.strata/runtime.json`: the small part of a notebook's state that outlives a session."""

    def __init__(self, path: Path) -> None:
        self._notebook = Path(os.path.realpath(path))

    def read(self) -> dict[str, Any]:
        """The file can be deleted at any time, so a missing or damaged one reads as empty."""
        try:
            state = json.loads(read_bytes(runtime_path(self._notebook, _STATE_FILE)))
        except (OSError, ValueError, RecursionError, NotebookError):
            return {}
        return state if isinstance(state, dict) else {}

    def update(self, **keys: Any) -> None:
        """Replace these top-level keys, and keep the others, whoever wrote them."""
        path = runtime_path(self._notebook, _STATE_FILE)
        with reporting("save", path), locked(make_runtime_folder(self._notebook)):
            old = self.read()
            if old | keys != old or not path.exists():
                write_atomically(path, json.dumps(old | keys).encode())


def inode_of(path: os.PathLike[str]) -> int | None:
    """It changes when a file or folder is deleted and made again."""
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
