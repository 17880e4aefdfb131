"""Errors in a notebook's files, in an edit to them, or in running a cell."""

from __future__ import annotations

from pathlib import Path


class NotebookError(Exception):
    """A fault in a notebook. As text it reads `file:line: message`."""

    def __init__(
        self, message: str, file: Path | str | None = None, line: int | None = None
    ) -> None:
        super().__init__(message, file, line)
        self.message = message
        self.file = None if file is None else Path(file)
        self.line = line

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return f"{place}: {self.message}" if place else self.message


class NotANotebook(NotebookError):
    """There is no such folder, or no notebook.toml in it."""


class NotFound(NotebookError):
    """The cell, variant group or stored version that was named does not exist."""


class AlreadyExists(NotebookError):
    """Going ahead would write over something."""


class InvalidEdit(NotebookError):
    """The caller's value is at fault. Nothing was written."""


class TooLarge(NotebookError):
    """An input is past one of the stated limits."""


class SourceConflict(NotebookError):
    """The cell changed since the version that an edit was based on."""

    def __init__(self, cell_id: str, source: str, source_hash: str) -> None:
        super().__init__(f"cell {cell_id} changed since this edit began")
        self.cell_id = cell_id
        self.source = source
        self.source_hash = source_hash


class CellError(Exception):
    """An error that fails the running cell with its message and no traceback."""
