"""Reading a notebook that is a folder: notebook.toml, and the files in cells/."""

from __future__ import annotations

import errno
import os
import posixpath
import stat
from collections.abc import Hashable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

from strata import system
from strata.notebook import decoding, files, locations
from strata.notebook.errors import NotebookError
from strata.notebook.formats.entries import metadata_in
from strata.notebook.manifest import error_at, parse_manifest
from strata.notebook.models import EXTENSIONS, CellEntry
from strata.notebook.storage import Keys, Location, Storage
from strata.notebook.toml_text import parse_toml
from strata_kernel.common.disk import version

TEST_SUFFIX = ".test.py"
_TextCache = dict[str, tuple[Hashable, str]]
"""By file name, the file's signature when it was last read, and its text."""
_LANGUAGE_OF_SUFFIX = {suffix.lower(): name for name, suffix in reversed(EXTENSIONS.items())}


def tests_file(cell_id: str) -> str:
    """Where a cell's tests are, relative to cells/."""
    return cell_id.replace("/", "%2F") + TEST_SUFFIX


def language_of(file: str) -> str | None:
    """The language that a file's extension suggests."""
    return _LANGUAGE_OF_SUFFIX.get(posixpath.splitext(file)[1].lower())


class FolderStorage(Storage):
    """One reading of a notebook's folder. It is made before every run, in few system calls.

    A cell's file is read again unless its size, inode and times are as they were for `previous`,
    and were already old enough to trust then.
    """

    def __init__(self, folder: Path, previous: Storage | None) -> None:
        last = previous if isinstance(previous, FolderStorage) else None
        self.cells_root = self._folder = folder
        self.settings_file: Path = last.settings_file if last else folder / locations.MANIFEST
        self.version = self._raw = files.read_manifest_bytes(folder)
        if last and last.version == self.version:
            self.manifest = last.manifest
        else:
            self.manifest = parse_manifest(self._text, self.settings_file)
        self._cells = locations.inside(folder, locations.CELLS)
        self._prefix = f"{self._cells}/"
        self._texts: _TextCache = last._texts if last else {}
        names = files.names_in(self._cells)
        if len(self._texts) > len(names):
            self._texts.clear()
        tests = names if any(map(str.endswith, names, repeat(TEST_SUFFIX))) else set()
        self.texts = [self._read(i, entry, tests) for i, entry in enumerate(self.manifest.cells)]

    @property
    def data(self) -> dict[str, Any]:
        return parse_toml(self._text, self.settings_file)

    @property
    def metadata(self) -> dict[str, Any]:
        return metadata_in(self.data)

    def error_at(self, keys: Keys, message: str) -> NotebookError:
        return error_at(self._text, self.settings_file, keys, message)

    def locate(self, entry: CellEntry, line: int | None) -> Location:
        return Location(self._folder / locations.CELLS / entry.file, line)

    def source_error(self, entry: CellEntry, line: int, message: str) -> NotebookError:
        return NotebookError(message, self._cells / entry.file, line)

    def paths(self) -> tuple[set[str], set[str]]:
        top, entries = str(self._folder), self.manifest.cells
        cells = os.path.join(top, locations.CELLS)
        sources = {os.path.normpath(f"{cells}/{entry.file}") for entry in entries}
        sources |= {os.path.realpath(path) for path in sources if os.path.islink(path)}
        tested = (entry for entry, (_, tests) in zip(entries, self.texts, strict=True) if tests)
        tests = (os.path.join(cells, tests_file(entry.id)) for entry in tested)
        parents = {path.rpartition(os.sep)[0] for path in sources}
        folders = {cells, *(folder for parent in parents for folder in _up_to(top, parent))}
        return {str(self.settings_file), *sources, *tests}, folders

    def unlisted_files(self) -> list[str]:
        listed = {
            posixpath.normpath(cell.file) if "/" in cell.file else cell.file
            for cell in self.manifest.cells
        }
        return sorted(
            name
            for name in files.names_in(self._folder / locations.CELLS) - listed
            if language_of(name)
            and not name.startswith((".", "#", "__"))
            and not name.endswith(TEST_SUFFIX)
        )

    @property
    def _text(self) -> str:
        return decoding.decode(self._raw, self.settings_file)

    def _read(self, index: int, entry: CellEntry, test_files: set[str]) -> tuple[str, str]:
        try:
            source = self._read_text(entry.file)
            has_tests = test_files and tests_file(entry.id) in test_files
            return source, self._read_text(tests_file(entry.id)) if has_tests else ""
        except OSError as error:
            file = os.path.relpath(error.filename or entry.file, self._folder)
            problem = f"cannot read {file} ({error.strerror})"
            if error.errno == errno.ENOENT:
                problem = f"{file} is missing"
            raise self.error_at(("cells", index, "file"), f"cell {entry.id}: {problem}") from None

    def _read_text(self, file: str) -> str:
        path = self._prefix + file
        if "/" in file or stat.S_ISLNK((status := os.lstat(path)).st_mode):
            real = locations.inside(self._folder, f"{locations.CELLS}/{file}")
            return decoding.decode(files.read_bytes(real), path)
        now = version(status)
        if (known := self._texts.get(file)) and known[0] == now:
            return known[1]
        text = decoding.decode(files.read_bytes(path, system.NO_FOLLOW), path)
        self._texts[file] = now, text
        return text


def _up_to(top: str, folder: str) -> Iterator[str]:
    while folder.startswith(top + os.sep):
        yield folder
        folder = os.path.dirname(folder)
