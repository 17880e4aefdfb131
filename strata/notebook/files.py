"""Reading files and folders, with errors that a user can act on."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from strata import system
from strata.notebook.errors import NotANotebook, NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.locations import (
    MANIFEST,
    inside,
)


def read_bytes(path: Path | str, flags: int = 0, limit: int = MAX_FILE_BYTES) -> bytes:
    """A regular file's content. It never waits on a pipe, or reads past the size limit."""
    descriptor = os.open(path, system.READ | flags)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise NotebookError("this is not a regular file", path)
        if status.st_size > limit:
            raise TooLarge(f"this file is over the limit of {limit >> 20} MiB", path)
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
    return f"not a notebook: give an .ipynb, a `# %%` script, or the folder that holds {MANIFEST}"


def names_in(folder: Path | str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def inode_of(path: os.PathLike[str]) -> int | None:
    """It changes when a file or folder is deleted and made again."""
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into a `NotebookError` that names the action."""
    try:
        yield
    except OSError as error:
        raise NotebookError(f"cannot {action}: {error.strerror or error}", path) from error
