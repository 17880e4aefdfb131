"""What Strata needs to know of the git repository around a notebook. It never runs git."""

from __future__ import annotations

import os
import struct
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from strata import system
from strata.notebook import files, locations
from strata.notebook.errors import NotebookError
from strata_kernel.common.disk import version_at

_COMPRESSED_INDEX = struct.pack(">4sI", b"DIRC", 4)  # Its paths leave out what they share.
_MAX_INDEX_BYTES = 2**25


def find_repository(path: Path) -> tuple[Path, Path] | None:
    """The root of the work tree that holds a path, and its git folder."""
    for folder, marker in _markers(path):
        if not os.access(marker, os.F_OK):  # Every run asks, and this raises no exception.
            continue
        if os.path.isdir(marker):
            return folder, Path(marker)
        with suppress(OSError, NotebookError):  # In a work tree or submodule it is a pointer.
            pointer = os.fsdecode(files.read_bytes(marker))
            return folder, folder / pointer.removeprefix("gitdir:").strip()
    return None


@lru_cache(maxsize=256)
def _markers(path: Path) -> list[tuple[Path, str]]:
    return [(folder, f"{folder}/.git") for folder in (path, *path.parents)]


def is_tracked(file: Path) -> bool:
    """Whether git's index lists a file. An index that cannot be searched is taken to."""
    if not (found := find_repository(file.parent)):
        return False
    index = f"{found[1]}/index"
    return "\0" not in index and _lists(index, version_at(index), bytes(file.relative_to(found[0])))


@lru_cache(maxsize=1024)
def _lists(index: str, _version: Hashable, path: bytes) -> bool:
    if not os.path.isfile(index):
        return False
    with suppress(OSError), open(os.open(index, system.READ), "rb") as file:
        content = file.read(min(os.fstat(file.fileno()).st_size, _MAX_INDEX_BYTES))
        if content.startswith(_COMPRESSED_INDEX) or len(content) == _MAX_INDEX_BYTES:
            return True
        # An entry ends with the length of its path, the path, and a zero.
        return struct.pack(">H", len(path)) + path + b"\0" in content
    return False


def last_update(folder: Path, stamp: datetime | None) -> datetime | None:
    """A manifest's `updated_at`. One that git tracks is not stamped, so its file's time counts."""
    manifest = folder / locations.MANIFEST
    with suppress(OSError, ValueError, OverflowError):
        saved = datetime.fromtimestamp(manifest.stat().st_mtime, UTC)
        if is_tracked(manifest):
            return max(saved, stamp or saved)
    return stamp
