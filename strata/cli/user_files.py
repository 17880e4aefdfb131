"""The files that a command is told to read or write."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from strata.notebook import files
from strata.notebook.discovery import is_notebook
from strata.notebook.document import load_notebook
from strata.notebook.errors import TooLarge
from strata.notebook.limits import MAX_FILE_BYTES


def notebook_path(directory: str) -> Path:
    """For commands that need only .strata/, and so work while the notebook cannot be loaded."""
    path = Path(os.path.realpath(directory))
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
    return files.decode(raw, name)


@contextmanager
def output_file(name: str) -> Iterator[BinaryIO]:
    """A file that replaces `name` only once it is completely written."""
    path = Path(os.path.realpath(name))
    with files.reporting("write it", Path(name)):
        if os.path.exists(name) and not os.path.isfile(name):  # A pipe or a device.
            with open(name, "wb") as stream:
                yield stream
            return
        with files.staged(path, b"") as temporary:
            with temporary.open("wb") as file:
                yield file
            temporary.replace(path)
