"""The files that a command is told to read or write."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from strata.notebook import atomic, decoding, files
from strata.notebook.discovery import is_notebook
from strata.notebook.document import load_notebook
from strata.notebook.errors import NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.locations import real_notebook_path
from strata.notebook.secrets import passwords_in
from strata_kernel.common.variables import redact

_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")


def notebook_path(directory: str) -> Path:
    """For commands that need only .strata/, and so work while the notebook cannot be loaded."""
    path = real_notebook_path(directory)
    if not is_notebook(path):
        load_notebook(path)  # It raises, and says why.
    return path


def read_source(name: str) -> str:
    """`-` is standard input."""
    if name == "-":
        raw = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    else:
        with open(name, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise TooLarge(f"this file is over the limit of {MAX_FILE_BYTES >> 20} MiB", name)
    return decoding.decode(raw, name)


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """A file that replaces `name` only once it is completely written."""
    path = Path(os.path.realpath(name))
    with files.reporting("write it", Path(name)):
        if os.path.exists(name) and not os.path.isfile(name):  # A pipe or a device.
            with open(name, "wb") as stream:
                yield stream
            return
        with atomic.staged(path, b"") as temporary:
            with temporary.open("wb") as file:
                yield file
            temporary.replace(path)


def is_url(name: str) -> bool:
    return "://" in name and not name.startswith("file://")


def local_name(name: str) -> str:
    return os.path.expanduser(name.removeprefix("file://"))


def read_source_or_url(name: str) -> str:
    if not is_url(name):
        return read_source(local_name(name))
    with _remote(name, "read") as (filesystem, path), filesystem.open(path) as file:
        raw = file.read(MAX_FILE_BYTES)
    return decoding.decode(raw, redact(name, passwords_in(name)))


def write_file_or_url(name: str, content: bytes) -> None:
    """Replace a file in one step, making its folder if need be."""
    if not is_url(name):
        with files.reporting("make its folder", Path(name)):
            Path(local_name(name)).parent.mkdir(parents=True, exist_ok=True)
        with output_file(local_name(name)) as file:
            file.write(content)
        return
    with _remote(name, "write") as (filesystem, path):
        if name.partition("://")[0] in _OBJECT_STORES:  # An upload appears whole or not at all.
            filesystem.pipe_file(path, content)
            return
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        filesystem.pipe_file(draft := f"{path}.{os.urandom(6).hex()}.tmp", content)
        filesystem.mv(draft, path)


@contextmanager
def _remote(url: str, verb: str) -> Iterator[tuple[Any, str]]:
    """An fsspec file system, and the path in it."""
    import fsspec

    try:
        yield fsspec.core.url_to_fs(url)
    except Exception as error:  # Each library has errors of its own.
        reason = "there is no such file or bucket" if type(error) is FileNotFoundError else error
        raise NotebookError(redact(f"cannot {verb} {url}: {reason}", passwords_in(url))) from None
