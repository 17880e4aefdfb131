"""Writing and deleting the files in cells/, without ever losing what they held."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from strata.notebook import files
from strata.notebook.document import conflict_line, source_hash
from strata.notebook.errors import AlreadyExists, InvalidEdit, NotebookError, SourceConflict
from strata.notebook.limits import MAX_SOURCE_CHARACTERS

Keep = Callable[[str, str, str, str], None]
"""Takes (cell id, file, text, reason) before that text is overwritten or deleted."""


def checked_source(text: str, language: str) -> str:
    """`text` as it will be saved. Refuses what would make the notebook fail to load."""
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise InvalidEdit(f"a cell may have at most {MAX_SOURCE_CHARACTERS:,} characters")
    text = files.normalize(text)
    if line := conflict_line(text, language):
        raise InvalidEdit(f"line {line} starts an unresolved merge conflict")
    return text


class CellFile:
    """One file in cells/. The caller holds the notebook's lock."""

    def __init__(self, folder: Path, cell_id: str, file: str, keep: Keep) -> None:
        self._cell_id = cell_id
        self._file = file
        self._keep = keep
        self._link = folder / files.CELLS / file
        self._path = files.structural_path(folder, f"{files.CELLS}/{file}")
        if self._path == folder / files.MANIFEST:
            raise NotebookError("this path leads to the manifest", self._link)

    def exists(self) -> bool:
        return os.path.lexists(self._link)

    def text(self) -> str | None:
        raw = self._bytes()
        return None if raw is None else files.decode(raw, self._link)

    def create(self, content: bytes) -> None:
        if self.exists():
            raise AlreadyExists("this file exists already", self._link)
        with files.reporting("save", self._link):
            self._path.parent.mkdir(exist_ok=True)
            files.write_atomically(self._path, content)

    def write(
        self,
        text: str,
        language: str,
        known: str,
        base_hash: str | None = None,
        on_displaced: files.OnDisplaced | None = None,
    ) -> bool:
        """Save `text` in the file's own style. `known` is what the caller last saw there."""
        text = checked_source(text, language)
        raw = self._bytes()
        current = None if raw is None else files.decode(raw, self._link)
        if current is not None and current != text:
            if base_hash is not None and base_hash != source_hash(current):
                raise SourceConflict(self._cell_id, current, source_hash(current))
            if line := conflict_line(current, language):
                raise NotebookError("unresolved merge conflict", self._link, line)
        if known not in ("", current, text):  # Another program replaced it, and we have not looked.
            self._keep(self._cell_id, self._file, known, "reload")
        if current == text:
            return False
        content = files.TextStyle.of(raw or b"").encode(text)
        self._remember(raw or b"", "edit" if current == known else "external")
        with files.reporting("save", self._link):
            if raw is None:
                self._path.parent.mkdir(exist_ok=True)
            displaced = files.swap(self._path, content, on_displaced)
        if displaced != raw:
            self._remember(displaced, "external")
        return True

    def rename(self, other: CellFile) -> None:
        with files.reporting("rename it", self._link):
            os.rename(self._link, other._link)

    def delete(self) -> None:
        """Of a symlink, only the link goes."""
        if raw := self._bytes():
            self._remember(raw, "delete")
        with files.reporting("delete it", self._link):
            self._link.unlink(missing_ok=True)

    def _bytes(self) -> bytes | None:
        with files.reporting("read it", self._link):
            try:
                return files.read_bytes(self._path)
            except FileNotFoundError:
                return None

    def _remember(self, raw: bytes, reason: str) -> None:
        if raw:
            text = files.normalize(raw.decode(errors="backslashreplace"))
            self._keep(self._cell_id, self._file, text, reason)
