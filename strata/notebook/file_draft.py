"""Saving a notebook that is one file. A save replaces the whole file in one step."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from strata.notebook import atomic, decoding, files, locations
from strata.notebook.errors import ChangedMeanwhile, NotebookError, NotFound, TooLarge
from strata.notebook.folder import tests_file
from strata.notebook.formats import entries
from strata.notebook.formats.document import Data, Document, DocumentCell, Outputs, with_settings
from strata.notebook.formats.matching import KnownCell, assign_ids
from strata.notebook.formats.reading import read_document, size_limit
from strata.notebook.models import NotebookToml
from strata.notebook.saving import Draft
from strata.notebook.single_file import FileStorage, implied_settings, read_file, read_when_whole
from strata.notebook.sources import CellText, SaveToHistory

_Key = tuple[str, bool]  # A cell's id, and whether its tests are meant.


class FileDraft(Draft):
    """An editable copy of a notebook's file. Its cells' texts change only when it is saved."""

    def __init__(self, path: Path, file: Path, save_to_history: SaveToHistory) -> None:
        self._path, self._file, self._save_to_history = path, file, save_to_history
        self.storage = read_when_whole(path, file)
        self.texts: dict[_Key, str | None] = {}  # Those that changed. None if one was deleted.
        self.on_displaced: atomic.OnDisplaced | None = None
        self._spellings: dict[str, str] = {}
        self._outputs: dict[str, Outputs] = {}

    @property
    def manifest(self) -> NotebookToml:
        return self.storage.manifest

    def cell_text(self, cell_id: str, file: str) -> CellText:
        key = cell_id, file == tests_file(cell_id)
        return _EmbeddedText(self, key, file, self._save_to_history)

    def text(self, key: _Key) -> str | None:
        if key in self.texts or key[0] not in self.storage.index_of:
            return self.texts.get(key)
        source, tests = self.storage.texts[self.storage.index_of[key[0]]]
        return (tests or None) if key[1] else source

    def spell_as(self, cell_id: str, text: str) -> None:
        self._spellings[cell_id] = text

    def put_outputs(self, outputs: Mapping[str, Outputs], even_if_stripped: bool) -> None:
        if self.storage.holds_outputs or even_if_stripped:
            self._outputs |= outputs

    def save_texts(self) -> None:
        if self.texts or self._outputs:
            self._save(self._written())

    def _written(self) -> Data:
        return self.storage.data

    def _write(self) -> None:
        self._save(self.data)

    def _save(self, data: Data) -> None:
        old = self.storage
        document, cells = self._document(data)
        chunks = document.chunks()
        if sum(map(len, chunks)) > (limit := size_limit(self._path)):
            raise TooLarge(f"it would be over the limit of {limit >> 20} MiB", self._path)
        known = old.known.followed_by(atomic.digest_of(chunks), cells)
        known.is_saved = document.has_ids and all(
            entries.own_id(cell) == each.id
            for cell, each in zip(document.cells, cells, strict=True)
        )
        new = FileStorage(document, known, old)
        new.holds_outputs |= old.holds_outputs  # Losing its last output is not being stripped.
        with files.reporting("save", self._path):
            known.save(self._path)  # First, so that whoever reads the new file finds its ids.
            try:
                if known.digest != old.known.digest:
                    self._replace(chunks, old.known.digest)
            except BaseException:
                old.known.is_saved = False
                with suppress(OSError, NotebookError):
                    old.known.save(self._path)
                raise
        new.become_latest()
        self.storage, self.texts, self._outputs = new, {}, {}

    def _replace(self, chunks: atomic.Content, digest: str) -> None:
        if not os.access(self._file, os.W_OK) and self._file.exists():
            raise NotebookError("cannot save: the file is read-only", self._path)
        scratch = locations.make_runtime_folder(self._file)
        if not atomic.replace_unchanged(self._file, chunks, digest, scratch, self.on_displaced):
            raise ChangedMeanwhile(self._path)

    def _document(self, data: Data) -> tuple[Document, list[KnownCell]]:
        old, written = self.storage.document, self.storage.settings
        tables = sorted(data.get("cells", []), key=lambda table: table["order"])
        cells = [self._cell(table) for table in tables]
        implied = implied_settings(old)
        settings = {
            key: value
            for key, value in data.items()
            if key != "cells" and (key in written or implied.get(key) != value)
        }
        document = old.with_contents(with_settings(old.metadata, settings), cells)
        known = []
        for table, meant, cell in zip(tables, cells, document.cells, strict=True):
            source = self.text((table["id"], False)) or ""
            # A script's settings may be in one of its cells, which then changes with them.
            is_as_meant = cell is meant or cell.source.rstrip("\n") == source.rstrip("\n")
            known.append(KnownCell(table["id"], cell.kind, source if is_as_meant else cell.source))
        return document, known

    def _cell(self, table: Data) -> DocumentCell:
        storage, cell_id = self.storage, table["id"]
        source, tests = (self.text((cell_id, is_tests)) or "" for is_tests in (False, True))
        if (index := storage.index_of.get(cell_id)) is None:
            old = storage.document.blank_cell(cell_id, self._spellings.get(cell_id, ""))
        else:
            old, was = storage.document.cells[index], storage.data["cells"][index]
            is_same = table is was or table == was | {"order": table["order"]}
            if is_same and (source, tests) == storage.texts[index] and cell_id not in self._outputs:
                return old
        cell = entries.cell_of(table, source, tests, entries.code_language(storage.document), old)
        return replace(cell, new_outputs=self._outputs.get(cell_id))


class _EmbeddedText(CellText):
    """A cell's source or tests in a `FileDraft`."""

    def __init__(
        self, draft: FileDraft, key: _Key, file: str, save_to_history: SaveToHistory
    ) -> None:
        super().__init__(key[0], file, draft.storage.settings_file, save_to_history)
        self._draft, self._key = draft, key
        self._before = draft.text(key)  # For `delete`, which comes after the save.

    def exists(self) -> bool:
        return self._draft.text(self._key) is not None

    def create(self, content: bytes) -> None:
        self._draft.texts[self._key] = decoding.normalize(content.decode())

    def delete(self) -> None:
        if self._before:
            self._save_to_history(self._cell_id, self._file, self._before, "delete")
        self.unlink()

    def unlink(self) -> None:
        if self.exists():
            self._draft.texts[self._key] = None

    def rename(self, other: CellText) -> None:
        """Its name is made from its cell's id and language."""

    def _read(self) -> bytes | None:
        text = self._draft.text(self._key)
        return None if text is None else text.encode(errors="replace")

    def _replace(
        self, old: bytes | None, content: bytes, on_displaced: atomic.OnDisplaced | None
    ) -> bytes | None:
        if self._draft.text((self._cell_id, False)) is None:
            self._save_to_history(self._cell_id, self._file, content.decode(), "conflict")
            raise NotFound(f"cell {self._cell_id} has been deleted; its history has this text")
        self._draft.on_displaced = on_displaced
        self.create(content)
        return old


def sources_lost_in(raw: bytes, path: Path, file: Path) -> list[tuple[str, str, str]]:
    """The id, file and source of each cell that another version of the file has differently."""
    storage = read_file(path, file)
    cells = read_document(raw, path).cells
    found = [KnownCell(entries.own_id(cell), cell.kind, cell.source) for cell in cells]
    present = {(cell.id, cell.content) for cell in storage.known.cells}
    language = entries.code_language(storage.document)
    return [
        (cell_id, entries.entry_of(cell, cell_id, language)["file"], cell.source)
        for cell_id, cell, each in zip(
            assign_ids(storage.known.cells, found), cells, found, strict=True
        )
        if (cell_id, each.content) not in present
    ]
