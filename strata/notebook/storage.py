"""What the rest of Strata needs from a notebook's files, whichever format they have."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from strata.notebook.errors import NotebookError
from strata.notebook.models import CellEntry, NotebookToml

Keys = Sequence[str | int]


class Location(NamedTuple):
    """Where some of a cell's source is. It prints as `file:line`, or as `file#cell:line`."""

    file: Path
    line: int | None = None
    cell_id: str | None = None  # If `line` counts from the top of this cell, not of the file.

    def __str__(self) -> str:
        cell = "" if self.cell_id is None else f"#{self.cell_id}"
        return f"{self.file}{cell}" + ("" if self.line is None else f":{self.line}")


class Storage(ABC):
    """One reading of a notebook's files. A `Draft` writes them."""

    settings_file: Path  # The file that lists the cells and holds the settings.
    manifest: NotebookToml
    texts: Sequence[tuple[str, str]]  # The source and tests of each of the manifest's cells.
    version: Hashable  # Equal for two readings that differ at most in `texts`.
    cells_root: Path  # The folder that has each text as a file, under cells/.

    output_digests: Mapping[str, str] = {}
    """By cell id, for the cells that have outputs in the notebook's file."""

    holds_outputs = False
    """Whether the outputs of runs belong in the notebook's file."""

    @property
    @abstractmethod
    def data(self) -> dict[str, Any]:
        """The manifest as it was written, with any keys that Strata does not know. Read only."""

    @property
    @abstractmethod
    def metadata(self) -> dict[str, Any]:
        """The notebook's Jupyter metadata, without Strata's settings."""

    @property
    def kernelspec(self) -> str | None:
        """The Python kernel that the file names. Jupyter's default, `python3`, names none."""
        return None

    @abstractmethod
    def error_at(self, keys: Keys, message: str) -> NotebookError:
        """An error that points at the file and line of one of the manifest's values."""

    @abstractmethod
    def locate(self, entry: CellEntry, line: int | None) -> Location:
        """Where a cell is, or one line of its source."""

    @abstractmethod
    def source_error(self, entry: CellEntry, line: int, message: str) -> NotebookError:
        """An error that points at a line of a cell, or as near to it as the file allows."""

    @abstractmethod
    def paths(self) -> tuple[set[str], set[str]]:
        """The files that hold the notebook, and the folders in which they may come and go."""

    def unlisted_files(self) -> list[str]:
        """Files that look like cells but are not in the manifest."""
        return []

    def saved_outputs(self, cell_id: str) -> list[dict[str, Any]]:
        """The outputs that the notebook's file holds for a cell."""
        return []

    def cell_text(self, cell_id: str) -> str:
        """A cell as the notebook's file spells it, if it has more than its entry and texts."""
        return ""

    def keep_state(self, texts: Iterable[tuple[str, str]]) -> None:  # noqa: B027
        """Write to the state folder what the format cannot hold itself. It never raises.

        `texts` has the name and present content of each Python file of `cells_root`.
        """
