"""Earlier texts of cells, kept in .strata/history/ whenever one is overwritten or deleted.

Each cell has a log of JSON lines, so keeping a version is one append. A full log replaces the
cell's previous one. Over the total size, the least recently written logs are deleted.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from strata.notebook import files
from strata.notebook.document import source_hash
from strata.notebook.errors import NotFound

LOG_BYTES = 2 * 2**20
TOTAL_BYTES = 128 * 2**20


class HistoryEntry(Struct, frozen=True):
    """One earlier text of a cell's file."""

    id: str
    cell_id: str
    file: str
    saved_at: str  # ISO 8601, in UTC.
    reason: str
    source: str


class SourceHistory:
    """The logs of one notebook's earlier cell texts. It writes only under .strata/."""

    def __init__(
        self, path: Path, log_bytes: int = LOG_BYTES, total_bytes: int = TOTAL_BYTES
    ) -> None:
        self._notebook = Path(os.path.realpath(path))
        self._log_bytes = log_bytes
        self._total_bytes = total_bytes

    def keep(self, cell_id: str, file: str, source: str, reason: str) -> None:
        """Log a text that is about to be lost.

        `reason` is "edit", "delete", "external" (another program wrote this text) or "reload"
        (another program replaced it).
        """
        saved_at = datetime.now(UTC).isoformat(timespec="microseconds")
        record = {"id": os.urandom(5).hex(), "cell_id": cell_id, "file": file}
        record |= {"saved_at": saved_at, "reason": reason, "source": source}
        line = b"\n" + json.dumps(record).encode()  # Newline first: a crash may have torn a line.
        log = files.runtime_path(self._notebook, f"history/{_log_name(cell_id)}.jsonl")
        with files.reporting("keep the previous text", log):
            try:
                size = _append(log, line)
            except FileNotFoundError:
                files.make_runtime_folder(self._notebook, "history")
                size = _append(log, line)
            if size > self._log_bytes:
                with suppress(FileNotFoundError):
                    log.replace(log.with_suffix(".old"))
                self._prune(log.parent)
            elif size == len(line) and reason == "delete":
                self._prune(log.parent)

    def versions(self, cell_id: str | None = None, limit: int | None = None) -> list[HistoryEntry]:
        """Newest first, of one cell or of all, deleted cells included."""
        return sorted(self._read(cell_id), key=lambda v: v.saved_at, reverse=True)[:limit]

    def get(self, version_id: str) -> HistoryEntry:
        for version in self._read(None):
            if version.id == version_id:
                return version
        raise NotFound(f"no kept version has the id {version_id!r}")

    def _read(self, cell_id: str | None) -> Iterator[HistoryEntry]:
        folder = files.runtime_path(self._notebook, "history")
        for log in folder.glob("*" if cell_id is None else f"{_log_name(cell_id)}.*"):
            if log.is_symlink() or not log.is_file():
                continue
            with suppress(FileNotFoundError):
                for line in log.read_bytes().splitlines():
                    with suppress(ValueError, TypeError):
                        yield HistoryEntry(**json.loads(line))

    def _prune(self, folder: Path) -> None:
        with suppress(FileNotFoundError):  # Another process is pruning too.
            logs = [(log.lstat(), log) for log in folder.iterdir()]
            total = 0
            for status, log in sorted(logs, key=lambda pair: -pair[0].st_mtime_ns):
                total += status.st_size
                if total > self._total_bytes:
                    log.unlink()


def _log_name(cell_id: str) -> str:
    return source_hash(cell_id)[:16]


def _append(log: Path, line: bytes) -> int:
    with open(log, "ab") as file:
        file.write(line)
        return file.tell()
