"""Writing and deleting the files in cells/, without ever losing what they held."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from strata.notebook import files
from strata.notebook.document import conflict_line, source_hash
from strata.notebook.errors import AlreadyExists, InvalidEdit, NotebookError, SourceConflict
from strata.notebook.limits import MAX_SOURCE_CHARACTERS

SaveToHistory = Callable[[str, str, str, str], None]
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

    def __init__(
        self, folder: Path, cell_id: str, file: str, save_to_history: SaveToHistory
    ) -> None:
        self._cell_id = cell_id
        self._file = file
        self._save_to_history = save_to_history
        self._named_path = folder / files.CELLS / file
        self._real_path = files.structural_path(folder, f"{files.CELLS}/{file}")
        if self._real_path == folder / files.MANIFEST:
            raise NotebookError("this path leads to the manifest", self._named_path)

    def exists(self) -> bool:
        return os.path.lexists(self._named_path)

    def text(self) -> str | None:
        raw = self._read()
        return None if raw is None else files.decode(raw, self._named_path)

    def create(self, content: bytes) -> None:
        if self.exists():
            raise AlreadyExists("this file exists already", self._named_path)
        with files.reporting("save", self._named_path):
            self._real_path.parent.mkdir(exist_ok=True)
            files.write_atomically(self._real_path, content)

    def write(
        self,
        text: str,
        language: str,
        last_seen: str,
        base_hash: str | None = None,
        on_displaced: files.OnDisplaced | None = None,
    ) -> bool:
        """Save `text` in the file's own style. `last_seen` is what the caller last saw there."""
        text = checked_source(text, language)
        raw = self._read()
        current = None if raw is None else files.decode(raw, self._named_path)
        if current is not None and current != text:
            if base_hash is not None and base_hash != source_hash(current):
                raise SourceConflict(self._cell_id, current, source_hash(current))
            if line := conflict_line(current, language):
                raise NotebookError("unresolved merge conflict", self._named_path, line)
        if last_seen not in ("", current, text):  # Another program has replaced the text since.
            self._save_to_history(self._cell_id, self._file, last_seen, "reload")
        if current == text:
            return False
        content = files.TextStyle.of(raw or b"").encode(text)
        self._save_bytes_to_history(raw or b"", "edit" if current == last_seen else "external")
        with files.reporting("save", self._named_path):
            if raw is None:
                self._real_path.parent.mkdir(exist_ok=True)
            displaced = files.swap(self._real_path, content, on_displaced)
        if displaced != raw:
            self._save_bytes_to_history(displaced, "external")
        return True

    def rename(self, other: CellFile) -> None:
        with files.reporting("rename it", self._named_path):
            os.rename(self._named_path, other._named_path)

    def delete(self) -> None:
        """If the file is a symlink, only the link is deleted."""
        if raw := self._read():
            self._save_bytes_to_history(raw, "delete")
        with files.reporting("delete it", self._named_path):
            self._named_path.unlink(missing_ok=True)

    def _read(self) -> bytes | None:
        with files.reporting("read it", self._named_path):
            try:
                return files.read_bytes(self._real_path)
            except FileNotFoundError:
                return None

    def _save_bytes_to_history(self, raw: bytes, reason: str) -> None:
        if raw:
            text = files.normalize(raw.decode(errors="backslashreplace"))
            self._save_to_history(self._cell_id, self._file, text, reason)
