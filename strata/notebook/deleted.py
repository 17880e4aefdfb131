"""The record of each deleted cell, from which it can be restored."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Struct

from strata.notebook import atomic, files, locations
from strata.notebook.errors import NotebookError, NotFound
from strata.notebook.folder import language_of, tests_file
from strata.notebook.sources import TOTAL_BYTES, HistoryEntry, SourceHistory, log_name, prune
from strata.notebook.structure import CellRecord

_FOLDER = "deleted"


class Deletion(Struct, frozen=True):
    """A cell as it was when it was deleted."""

    cell: CellRecord
    deleted_at: Annotated[datetime, msgspec.Meta(tz=True)]


class DeletedCells:
    """The last deletion of each cell, in .strata/deleted/, where saves cannot push it out.

    A record stays when its cell is restored, since it says which side of its neighbours it was on.
    """

    def __init__(self, path: Path, history: SourceHistory) -> None:
        self._notebook = locations.real_notebook_path(path)
        self._history = history

    def keep(self, records: Iterable[CellRecord]) -> None:
        now = datetime.now(UTC)
        with files.reporting(
            "keep the deleted cell", locations.state_folder(self._notebook) / _FOLDER
        ):
            folder = locations.make_runtime_folder(self._notebook, _FOLDER)
            for record in records:
                content = msgspec.json.encode(Deletion(record, now))
                atomic.write_atomically(self._path(record.id), content)
            prune(folder, TOTAL_BYTES)

    def was_kept_since(self, cell_id: str, seconds: float) -> bool:
        """Whether the cell's record was written after this `time.time()`."""
        deletion = _read(self._path(cell_id))
        return deletion is not None and deletion.deleted_at.timestamp() > seconds

    def find(self, cell_id: str) -> CellRecord | None:
        deletion = _read(self._path(cell_id))
        return deletion.cell if deletion else None

    def get(self, cell_id: str) -> CellRecord:
        """Like `find`, but a cell without a record is made from its last texts in the history."""
        if record := self.find(cell_id):
            return record
        if deletion := _from_versions(self._history.versions(cell_id)):
            return deletion.cell
        raise NotFound(f"no deleted cell has the id {cell_id!r}; the history lists them")

    def all(self, present: Collection[str]) -> list[Deletion]:
        """Newest first, without the cells in `present`."""
        folder = locations.runtime_path(self._notebook, _FOLDER)
        recorded = {each.cell.id: each for each in map(_read, folder.glob("*.json")) if each}
        unrecorded: dict[str, list[HistoryEntry]] = {}
        for version in self._history.versions_except({*present, *recorded}):
            unrecorded.setdefault(version.cell_id, []).append(version)
        found = [*recorded.values(), *filter(None, map(_from_versions, unrecorded.values()))]
        absent = (each for each in found if each.cell.id not in present)
        return sorted(absent, key=lambda each: each.deleted_at, reverse=True)

    def _path(self, cell_id: str) -> Path:
        return locations.runtime_path(self._notebook, f"{_FOLDER}/{log_name(cell_id)}.json")


def _read(path: Path) -> Deletion | None:
    with suppress(OSError, NotebookError, msgspec.DecodeError, UnicodeDecodeError):
        if not path.is_symlink() and path.is_file():
            return msgspec.json.decode(path.read_bytes(), type=Deletion)
    return None


def _from_versions(versions: Sequence[HistoryEntry]) -> Deletion | None:
    """What one cell's versions, newest first, tell of it. Format 1 kept nothing else."""
    last = next((each for each in versions if each.file != tests_file(each.cell_id)), None)
    if last is None:
        return None
    tests = versions[0].source if versions[0] is not last else ""  # They are deleted second.
    language = language_of(last.file) or "python"
    record = CellRecord(last.cell_id, language, last.source, tests, file=last.file)
    return Deletion(record, datetime.fromisoformat(last.saved_at))
