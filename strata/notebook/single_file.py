"""Reading a notebook that is one file: an .ipynb or a `# %%` script."""

from __future__ import annotations

import math
import os
import time
import uuid
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

from strata import system
from strata.notebook import atomic, files, locations, merge_conflicts
from strata.notebook.errors import NotANotebook, NotebookError
from strata.notebook.file_state import CellCopies, KnownCells
from strata.notebook.formats import entries
from strata.notebook.formats.document import OURS, Data, Document, table_at, text_at, with_settings
from strata.notebook.formats.matching import KnownCell
from strata.notebook.formats.reading import read_document, size_limit
from strata.notebook.manifest import validate_manifest
from strata.notebook.models import CellEntry
from strata.notebook.ordering import assign_orders
from strata.notebook.storage import Keys, Location, Storage
from strata_kernel.common.disk import version

_WRITING_SECONDS = 0.5
_PAUSE_SECONDS = 0.025
_LARGE_BYTES = 2**20
_DEFAULT_KERNELS = ("", "python", "python2", "python3")

_latest: WeakValueDictionary[Path, FileStorage] = WeakValueDictionary()
"""The last reading or save of each file that is in use, which spares parsing it again."""


class FileStorage(Storage):
    """One version of a notebook's file, with the ids of its cells."""

    def __init__(self, document: Document, known: KnownCells, previous: FileStorage | None) -> None:
        self.document, self.known, self.version = document, known, object()
        self.settings_file = path = document.path
        self.cells_root = locations.state_folder(path)
        self.file_version: Hashable = object()  # The file's, when it last had these contents.
        self.index_of = {cell.id: index for index, cell in enumerate(known.cells)}
        pairs = list(zip(document.cells, known.cells, strict=True))
        digests = ((each.id, cell.outputs_digest) for cell, each in pairs)
        self.output_digests = {cell_id: digest for cell_id, digest in digests if digest}
        self.holds_outputs = bool(self.output_digests)
        self.texts = [(each.source, entries.tests_of(cell)) for cell, each in pairs]
        self._copies: CellCopies = previous._copies if previous else CellCopies(path)

        language = entries.code_language(document)
        tables = [entries.entry_of(cell, each.id, language) for cell, each in pairs]
        orders = {entry.id: entry.order for entry in previous.manifest.cells} if previous else {}
        kept = assign_orders([orders.get(each.id) for each in known.cells])
        for table, order in zip(tables, kept, strict=True):
            table["order"] = order
        self._data = implied_settings(document) | self.settings | {"cells": tables}
        if previous and previous._data == self._data:
            self.manifest = previous.manifest
        else:
            self.manifest = validate_manifest(self._data, path, self.error_at)
        for entry, (source, _) in zip(self.manifest.cells, self.texts, strict=True):
            if line := merge_conflicts.conflict_line(
                source, entry.language
            ):  # Then no cell may be saved.
                raise self.source_error(entry, line, "unresolved merge conflict")

    @property
    def settings(self) -> Data:
        """Those that are written in the file."""
        return table_at(self.document.metadata, OURS)

    @property
    def data(self) -> Data:
        return self._data

    @cached_property
    def metadata(self) -> Data:
        return with_settings(self.document.metadata, {})

    @property
    def kernelspec(self) -> str | None:
        name = text_at(self.document.metadata, "kernelspec", "name")
        is_named = self.document.language == "python" and name.lower() not in _DEFAULT_KERNELS
        return name if is_named else None

    def error_at(self, keys: Keys, message: str) -> NotebookError:
        match keys:
            case ["cells", int(index), *_]:
                line: int | None = self.document.line_of_cell(index)
            case _:
                line = self.document.line_of_setting(keys)
        return NotebookError(message, self.settings_file, line)

    def locate(self, entry: CellEntry, line: int | None) -> Location:
        index = self.index_of.get(entry.id)
        if index is None or (first := self.document.line_of_source(index)) is None:
            return Location(self.settings_file, line, entry.id)
        return Location(self.settings_file, first + (line or 1) - 1)

    def source_error(self, entry: CellEntry, line: int, message: str) -> NotebookError:
        if (location := self.locate(entry, line)).cell_id is None:
            return NotebookError(message, location.file, location.line)
        index = self.index_of[entry.id]
        return self.error_at(("cells", index), f"cell {index + 1}, line {line}: {message}")

    def paths(self) -> tuple[set[str], set[str]]:
        file = locations.file_behind(self.settings_file)
        elsewhere = {file.parent} - {self.settings_file.parent}
        return {str(self.settings_file), str(file)}, set(map(str, elsewhere))

    def saved_outputs(self, cell_id: str) -> list[Data]:
        index = self.index_of.get(cell_id)
        return [] if index is None else self.document.outputs(self.document.cells[index])

    def cell_text(self, cell_id: str) -> str:
        return self.document.cells[self.index_of[cell_id]].text.decode()

    def keep_state(self, texts: Iterable[tuple[str, str]]) -> None:
        with suppress(OSError, NotebookError):  # A read-only folder must still open.
            if _latest.get(self.settings_file) is self:
                self.known.save(self.settings_file)
            self._copies.update(texts)

    def become_latest(self) -> None:
        _latest[self.settings_file] = self


def forget_reading(path: Path) -> None:
    _latest.pop(path, None)


def implied_identity(path: Path) -> Data:
    return {
        "notebook_id": str(uuid.uuid5(uuid.NAMESPACE_URL, os.fsencode(path).hex())),
        "name": os.fsencode(path.stem).decode(errors="replace"),
    }


def implied_settings(document: Document) -> Data:
    """What a file's settings are until someone sets them."""
    kernel = entries.implied_kernel(document)
    return implied_identity(document.path) | ({"kernel": kernel} if kernel else {})


def read_when_whole(path: Path, file: Path | None = None) -> FileStorage:
    """`read_file`, which waits a moment for a program that writes in place, as Jupyter does."""
    deadline = time.monotonic() + _WRITING_SECONDS
    while time.monotonic() < deadline and _age(file or path) < _WRITING_SECONDS:
        with suppress(NotebookError):
            return read_file(path, file)
        time.sleep(_PAUSE_SECONDS)
    return read_file(path, file)


def read_ahead(path: Path) -> FileStorage | None:
    """Read a file so that `read_file` need not, for as long as the result is held."""
    if not locations.is_single_file(path) or path.is_symlink():
        return None
    with suppress(OSError, NotebookError):
        if path.stat().st_size > _LARGE_BYTES and _age(path) < _PAUSE_SECONDS:
            time.sleep(_PAUSE_SECONDS)  # A newer time stamp could not vouch for this reading.
        return read_when_whole(path)
    return None


def _age(path: Path) -> float:
    try:
        return abs(time.time() - path.stat().st_ctime)
    except OSError:
        return math.inf


def read_file(path: Path, file: Path | None = None) -> FileStorage:
    """The notebook at `path`, or in `file` if that is where it links to. It follows no link itself.

    Raises `NotebookError` with the line. It writes nothing.
    """
    previous, file = _latest.get(path), file or path
    try:
        now = version(os.lstat(file))
        if previous and previous.file_version == now:
            return previous
        raw = files.read_bytes(file, system.NO_FOLLOW, size_limit(path))
    except (FileNotFoundError, NotADirectoryError):
        raise NotANotebook("no such file", path) from None
    except OSError as error:
        raise NotebookError(f"cannot read it: {error.strerror}", path) from None
    digest = atomic.digest_of([raw])
    if previous and previous.known.digest == digest:
        storage = previous
    else:
        document = read_document(raw, path, previous.document if previous else None)
        found = [KnownCell(entries.own_id(cell), cell.kind, cell.source) for cell in document.cells]
        known = KnownCells.identify(document, digest, found, previous.known if previous else None)
        storage = FileStorage(document, known, previous)
        if _latest.get(path) is previous:  # Else another thread has saved it meanwhile.
            storage.become_latest()
    storage.file_version = now
    return storage
