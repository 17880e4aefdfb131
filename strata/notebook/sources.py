"""Writing and deleting cells' texts, and the history that keeps what they held."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from strata.notebook import atomic, decoding, errors, files, locations, merge_conflicts
from strata.notebook.document import source_hash
from strata.notebook.limits import MAX_SOURCE_CHARACTERS

SaveToHistory = Callable[[str, str, str, str], None]
"""Takes (cell id, file, text, reason) before that text is overwritten or deleted."""

LOG_BYTES = 2 * 2**20
TOTAL_BYTES = 128 * 2**20
_PAUSE_SECONDS = 30  # A text that stood for this long was not half typed.
_CORRECTION_CHARACTERS = 10  # A save that takes out more than this is not just typing on.


def checked_source(text: str, language: str) -> str:
    """`text` as it will be saved. Refuses what would make the notebook fail to load."""
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise errors.InvalidEdit(f"a cell may have at most {MAX_SOURCE_CHARACTERS:,} characters")
    text = decoding.normalize(text)
    if line := merge_conflicts.conflict_line(text, language):
        raise errors.InvalidEdit(f"line {line} starts an unresolved merge conflict")
    return text


class CellText(ABC):
    """A cell's source or its tests, wherever they are stored. The caller holds the lock."""

    def __init__(self, cell_id: str, file: str, path: Path, save_to_history: SaveToHistory) -> None:
        self._cell_id = cell_id
        self._file = file
        self._named_path = path
        self._save_to_history = save_to_history

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def create(self, content: bytes) -> None: ...

    @abstractmethod
    def rename(self, other: CellText) -> None: ...

    @abstractmethod
    def delete(self) -> None: ...

    @abstractmethod
    def unlink(self) -> None:
        """Delete it without keeping its text."""

    def text(self) -> str | None:
        raw = self._read()
        return None if raw is None else decoding.decode(raw, self._named_path)

    def write(
        self,
        text: str,
        language: str,
        last_seen: str,
        base_hash: str | None = None,
        on_displaced: atomic.OnDisplaced | None = None,
    ) -> bool:
        """Save `text` in the file's own style. `last_seen` is what the caller last saw there."""
        text = checked_source(text, language)
        raw = self._read()
        current = None if raw is None else decoding.decode(raw, self._named_path)
        if current is not None and current != text:
            if base_hash is not None and base_hash != source_hash(current):
                raise errors.SourceConflict(self._cell_id, current, source_hash(current))
            if line := merge_conflicts.conflict_line(current, language):
                raise errors.NotebookError("unresolved merge conflict", self._named_path, line)
        if last_seen not in ("", current, text):  # Another program has replaced the text since.
            self._save_to_history(self._cell_id, self._file, last_seen, "reload")
        if current == text:
            return False
        content = decoding.TextStyle.of(raw or b"").encode(text)
        self._save_bytes_to_history(raw or b"", "edit" if current == last_seen else "external")
        if (displaced := self._replace(raw, content, on_displaced)) != raw:
            self._save_bytes_to_history(displaced or b"", "external")
        return True

    @abstractmethod
    def _read(self) -> bytes | None: ...

    @abstractmethod
    def _replace(
        self, old: bytes | None, content: bytes, on_displaced: atomic.OnDisplaced | None
    ) -> bytes | None:
        """Returns what it replaced, which is not `old` if another program has just saved."""

    def _save_bytes_to_history(self, raw: bytes, reason: str) -> None:
        if raw:
            text = decoding.normalize(raw.decode(errors="backslashreplace"))
            self._save_to_history(self._cell_id, self._file, text, reason)


class CellFile(CellText):
    """One file in cells/."""

    def __init__(
        self, folder: Path, cell_id: str, file: str, save_to_history: SaveToHistory
    ) -> None:
        super().__init__(cell_id, file, folder / locations.CELLS / file, save_to_history)
        self._real_path = locations.structural_path(folder, f"{locations.CELLS}/{file}")
        if self._real_path == folder / locations.MANIFEST:
            raise errors.NotebookError("this path leads to the manifest", self._named_path)

    def exists(self) -> bool:
        return os.path.lexists(self._named_path)

    def create(self, content: bytes) -> None:
        if self.exists():
            raise errors.AlreadyExists("this file exists already", self._named_path)
        with files.reporting("save", self._named_path):
            self._real_path.parent.mkdir(exist_ok=True)
            atomic.write_atomically(self._real_path, content)

    def rename(self, other: CellText) -> None:
        with files.reporting("rename it", self._named_path):
            os.rename(self._named_path, other._named_path)

    def delete(self) -> None:
        """If the file is a symlink, only the link is deleted."""
        if raw := self._read():
            self._save_bytes_to_history(raw, "delete")
        self.unlink()

    def unlink(self) -> None:
        with files.reporting("delete it", self._named_path):
            self._named_path.unlink(missing_ok=True)

    def _read(self) -> bytes | None:
        with files.reporting("read it", self._named_path):
            try:
                return files.read_bytes(self._real_path)
            except FileNotFoundError:
                return None

    def _replace(
        self, old: bytes | None, content: bytes, on_displaced: atomic.OnDisplaced | None
    ) -> bytes:
        with files.reporting("save", self._named_path):
            if old is None:
                self._real_path.parent.mkdir(exist_ok=True)
            return atomic.swap(self._real_path, content, on_displaced)


class HistoryEntry(Struct, frozen=True):
    """One earlier text of a cell's file."""

    id: str
    cell_id: str
    file: str
    saved_at: str  # ISO 8601, in UTC.
    reason: str
    source: str
    autosaves: int = 0  # How many later versions `group_autosaves` has folded into this one.


class SourceHistory:
    """Earlier texts of cells, kept in .strata/history/ whenever one is overwritten or deleted.

    Each cell has a log of JSON lines, so keeping a version is one append. A full log replaces the
    cell's previous one. Over the total size, the least recently written logs are deleted.
    """

    def __init__(
        self, path: Path, log_bytes: int = LOG_BYTES, total_bytes: int = TOTAL_BYTES
    ) -> None:
        self._notebook = locations.real_notebook_path(path)
        self._log_bytes = log_bytes
        self._total_bytes = total_bytes

    def keep(self, cell_id: str, file: str, source: str, reason: str) -> None:
        """Log a text that is about to be lost.

        `reason` is "edit", "delete", "external" (another program wrote this text), "reload"
        (another program replaced it), "conflict" (it lost one), "unsaved" (it was only typed) or
        "rewrite" (a change to many cells replaced it).
        """
        saved_at = datetime.now(UTC).isoformat(timespec="microseconds")
        record = {"id": os.urandom(5).hex(), "cell_id": cell_id, "file": file}
        record |= {"saved_at": saved_at, "reason": reason, "source": source}
        line = b"\n" + json.dumps(record).encode()  # Newline first: a crash may have torn a line.
        log = locations.runtime_path(self._notebook, f"history/{log_name(cell_id)}.jsonl")
        with files.reporting("keep the previous text", log):
            try:
                size = _append(log, line)
            except FileNotFoundError:
                locations.make_runtime_folder(self._notebook, "history")
                size = _append(log, line)
            if size > self._log_bytes:
                with suppress(FileNotFoundError):
                    log.replace(log.with_suffix(".old"))
                prune(log.parent, self._total_bytes)
            elif size == len(line) and reason == "delete":
                prune(log.parent, self._total_bytes)

    def versions(self, cell_id: str | None = None, limit: int | None = None) -> list[HistoryEntry]:
        """Newest first, of one cell or of all, deleted cells included."""
        return _newest_first(self._read(cell_id))[:limit]

    def versions_except(self, cell_ids: Iterable[str]) -> list[HistoryEntry]:
        """Newest first. The logs of these cells are not even read."""
        return _newest_first(self._read(None, set(map(log_name, cell_ids))))

    def get(self, version_id: str) -> HistoryEntry:
        for version in self._read(None):
            if version.id == version_id:
                return version
        raise errors.NotFound(f"no kept version has the id {version_id!r}")

    def _read(self, cell_id: str | None, skipped: Container[str] = ()) -> Iterator[HistoryEntry]:
        folder = locations.runtime_path(self._notebook, "history")
        for log in folder.glob("*" if cell_id is None else f"{log_name(cell_id)}.*"):
            if log.stem in skipped or log.is_symlink() or not log.is_file():
                continue
            with suppress(FileNotFoundError):
                for line in log.read_bytes().splitlines():
                    with suppress(ValueError, TypeError):
                        yield HistoryEntry(**json.loads(line))


def group_autosaves(
    versions: Sequence[HistoryEntry], current: Mapping[str, str]
) -> list[HistoryEntry]:
    """`versions`, newest first, with each stretch of typing folded into the text before it.

    `current` has each file's text now. A version stays if much of it was then taken out.
    """
    by_file: dict[tuple[str, str], list[HistoryEntry]] = {}
    for version in reversed(versions):
        by_file.setdefault((version.cell_id, version.file), []).append(version)
    groups: list[HistoryEntry] = []
    for (_, file), chain in by_file.items():
        texts = [*(version.source for version in chain), current.get(file, "")]
        groups.append(chain[0])
        for before, version, following in zip(chain, chain[1:], texts[2:], strict=False):
            if version.source == groups[-1].source:
                groups[-1] = groups[-1] if version.reason == "edit" else version
            elif _is_half_typed(before, version, following):
                groups[-1] = replace(groups[-1], autosaves=groups[-1].autosaves + 1)
            else:
                groups.append(version)
    return _newest_first(groups)


def _is_half_typed(before: HistoryEntry, version: HistoryEntry, following: str) -> bool:
    if not before.reason == version.reason == "edit":
        return False
    stood = datetime.fromisoformat(version.saved_at) - datetime.fromisoformat(before.saved_at)
    text = version.source
    start = _shared_start(text, following)
    end = _shared_start(text[start:][::-1], following[start:][::-1])
    is_kept = len(text) - start - end <= min(_CORRECTION_CHARACTERS, len(text) // 2)
    return is_kept and stood.total_seconds() < _PAUSE_SECONDS


def _shared_start(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _newest_first(versions: Iterable[HistoryEntry]) -> list[HistoryEntry]:
    return sorted(versions, key=lambda version: version.saved_at, reverse=True)


def prune(folder: Path, total_bytes: int) -> None:
    """Delete the least recently written files until the rest fit in `total_bytes`."""
    with suppress(FileNotFoundError):  # Another process is pruning too.
        logs = [(log.lstat(), log) for log in folder.iterdir()]
        total = 0
        for status, log in sorted(logs, key=lambda pair: -pair[0].st_mtime_ns):
            total += status.st_size
            if total > total_bytes:
                log.unlink()


def log_name(cell_id: str) -> str:
    return source_hash(cell_id)[:16]


def _append(log: Path, line: bytes) -> int:
    with open(log, "ab") as file:
        file.write(line)
        return file.tell()
