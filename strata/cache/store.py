"""A notebook's stored results: traces in an index, and their values in blobs."""

from __future__ import annotations

import json
import logging
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from strata.cache.trace import PARAMETERISED, Trace
from strata.notebook import files
from strata.notebook.errors import NotebookError
from strata_kernel.common.blobs import Blobs, hash_bytes

DEFAULT_CAP_BYTES = 10 * 2**30
SALT = "salt"  # The one memo that cannot be worked out again.
# The most traces under one key: of runs without parameters and, counted apart, of runs with them.
TRACES_PER_KEY = {False: 16, True: 1000}
_MOST_MEMOS = 20_000
_YOUNG_SECONDS = 60  # A blob this new may belong to a trace that is not committed yet.
FORMAT = 1
FOLDER = "artifacts"
FILE = f"index-{FORMAT}.sqlite"  # So releases with different formats never share a file.
_MAPPING_SLACK_BYTES = 1 << 24  # More than SQLite's mapping can grow by in one statement.

# A trace's `slot` is its `Trace.input_key`.
_SCHEMA = f"""
pragma auto_vacuum = incremental;
pragma journal_mode = wal;
begin immediate;
create table if not exists traces (
    slot text primary key, key text, used real, checksum text, body text, outputs text);
create index if not exists traces_by_key on traces (key);
create table if not exists blobs (slot text, name text, primary key (slot, name)) without rowid;
create table if not exists shown (cell text primary key, last text, success text) without rowid;
create table if not exists memo (key text primary key, checksum text, value text) without rowid;
pragma user_version = {FORMAT};
commit;
"""

# SQLite's complaint about a damaged schema quotes it, and so may not be UTF-8.
_TROUBLE = (sqlite3.Error, UnicodeDecodeError, OSError, NotebookError)

Statement = tuple[str, Sequence[Any]]
log = logging.getLogger(__name__)


class Shown(NamedTuple):
    """The run that a cell last showed, and the last of those that succeeded."""

    last: Trace
    success: Trace | None


class Index:
    """The store's SQLite file. It is only a cache, so trouble with it is a miss, never an error.

    The file is opened when it is first needed, and created only by a write.
    """

    def __init__(self, notebook: Path) -> None:
        self._notebook = notebook
        self.path = files.state_folder(notebook) / FOLDER / FILE
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._version: object = None
        self._shm_path = f"{self.path}-shm"
        self._mapped = 0, 0  # The inode and size of the shared-memory file.

    def read(self, query: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            connection = self._connect(create=False)
            return connection.execute(query, parameters).fetchall() if connection else []
        except _TROUBLE as error:
            self._recover(error)
            return []

    def write(self, statements: Iterable[Statement]) -> bool:
        """Run the statements in one transaction. Returns whether it was committed."""
        try:
            connection = self._connect(create=True)
            assert connection is not None
            with connection:
                connection.execute("begin immediate")
                for statement in statements:
                    connection.execute(*statement)
        except _TROUBLE as error:
            self._recover(error)
            return False
        return True

    def changed_elsewhere(self) -> bool:
        """Whether another process has written, replaced or deleted the file since the last call."""
        if self._inode != files.inode_of(self.path):
            self.close()
        rows = self.read("pragma data_version")
        before, self._version = self._version, (self._inode, rows)
        return before is not None and before != self._version

    def close(self) -> None:
        if self._connection:
            self._repair_shared_memory()
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = self._inode = None
        self._mapped = 0, 0

    def _repair_shared_memory(self) -> bool:
        """Regrow the file that SQLite maps if it was cut short, to avoid SIGBUS. True if it was."""
        with suppress(OSError):
            status, (inode, size) = os.lstat(self._shm_path), self._mapped
            if status.st_ino == inode and status.st_size < size:
                os.truncate(self._shm_path, size + _MAPPING_SLACK_BYTES)
                return True
            self._mapped = status.st_ino, status.st_size
        return False

    def _connect(self, create: bool) -> sqlite3.Connection | None:
        if self._connection and self._repair_shared_memory():
            self._discard()
        if self._connection is None and (create or files.inode_of(self.path) is not None):
            files.make_runtime_folder(self._notebook, FOLDER)
            path = files.runtime_path(self._notebook, f"{FOLDER}/{FILE}")
            self._connection = connection = sqlite3.connect(
                path, timeout=10, isolation_level=None, check_same_thread=False
            )
            # Waiting for the disk would stall the server, and a torn entry fails its checksum.
            connection.execute("pragma synchronous = off")
            if connection.execute("pragma user_version").fetchone()[0] != FORMAT:
                connection.executescript(_SCHEMA)
            self._inode = files.inode_of(self.path)
            self._repair_shared_memory()
            if create:  # Creating the file is not a change made elsewhere.
                self._version = (self._inode, connection.execute("pragma data_version").fetchall())
        return self._connection

    def _recover(self, error: Exception) -> None:
        self.close()
        name = getattr(error, "sqlite_errorname", "")
        is_garbled = isinstance(error, sqlite3.OperationalError | UnicodeDecodeError)
        is_garbled &= name in ("", "SQLITE_ERROR")
        # The error's own text may quote what a cell printed.
        log.warning("The result store cannot be used: %s", "it is damaged" if is_garbled else error)
        if is_garbled or name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            self._discard()

    def _discard(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm"):
            with suppress(OSError):
                os.unlink(f"{self.path}{suffix}")


class Store:
    """A notebook's traces and blobs on disk.

    Several processes may use it at once, and its folder may be deleted at any time.
    """

    def __init__(self, notebook: Path, cap_bytes: int = DEFAULT_CAP_BYTES) -> None:
        self.notebook, self.cap_bytes = notebook, cap_bytes
        self.index = Index(notebook)
        self.blobs = Blobs(self.index.path.parent / "blobs")

    def traces(self, key: str) -> list[Trace]:
        """The traces with a cache key, newest first, failures included."""
        query = "select checksum, body, outputs from traces where key = ? order by rowid desc"
        return [trace for row in self.index.read(query, [key]) if (trace := _decode(*row))]

    def holding(self, value: str) -> list[Trace]:
        """The traces that mention a value's hash or handle. This reads the whole index."""
        query = "select checksum, body, outputs from traces where instr(body, ?) limit 20"
        rows = self.index.read(query, [json.dumps(value)])
        return [trace for row in rows if (trace := _decode(*row))]

    def shown(self) -> dict[str, Shown]:
        query = """select slot, checksum, body, outputs from traces
            where slot in (select last from shown union select success from shown)"""
        traces = {slot: _decode(*row) for slot, *row in self.index.read(query)}
        return {
            cell: Shown(trace, traces.get(success))
            for cell, last, success in self.index.read("select cell, last, success from shown")
            if (trace := traces.get(last) or traces.get(success))
        }

    def commit(
        self, traces: Iterable[Trace], shown: Mapping[str, Shown | None], memos: Mapping[str, str]
    ) -> bool:
        """Add traces, whose blobs are in place, and say what cells show. None forgets a cell.

        The first text given for a memo's key stays.
        """
        statements = [statement for trace in traces for statement in _insertion(trace)]
        for key, text in memos.items():
            row = [key, _checksum(key, text), text]
            statements.append(("insert or ignore into memo values (?, ?, ?)", row))
        for cell, each in shown.items():
            if each is None:
                statements.append(("delete from shown where cell = ?", [cell]))
                continue
            slots = [each.last.input_key, each.success and each.success.input_key]
            statements.append(("insert or replace into shown values (?, ?, ?)", [cell, *slots]))
            statements.append(
                ("update traces set used = ? where slot = ?", [time.time(), slots[0]])
            )
        return self.index.write(statements)

    def touch(self, traces: Iterable[Trace]) -> None:
        """Count traces as used now, for eviction."""
        query = "update traces set used = ? where slot = ?"
        self.index.write((query, [time.time(), trace.input_key]) for trace in traces)

    def forget(self, traces: Iterable[Trace]) -> None:
        slots, tables = [trace.input_key for trace in traces], ("traces", "blobs")
        self.index.write((f"delete from {t} where slot = ?", [s]) for s in slots for t in tables)

    def attach(self, trace: Trace, blob: str) -> None:
        """Keep a blob that was derived from a trace's values for as long as the trace."""
        self.index.write([("insert or ignore into blobs values (?, ?)", [trace.input_key, blob])])

    def recall(self, key: str) -> str | None:
        """The text of a memo, if it is there and undamaged."""
        for checksum, text in self.index.read(
            "select checksum, value from memo where key = ?", [key]
        ):
            if isinstance(text, str) and checksum == _checksum(key, text):
                return text
            self.index.write([("delete from memo where key = ?", [key])])
        return None

    def size(self) -> int:
        folders = (self.index.path.parent, self.blobs.folder)
        return sum(status.st_size for folder in folders for _, status in _files_in(folder))

    def evict(self, everything: bool = False, keep_superseded: int | None = None) -> None:
        """Drop the least recently used results that no cell shows, until the store fits its cap.

        With `keep_superseded`, a cell keeps no more than that many besides those that it shows.
        """
        index = self.index
        if not index.path.exists():
            return
        if everything:
            index.write([(f"delete from {table}", ()) for table in ("traces", "blobs", "shown")])
        sizes = dict(_files_in(self.blobs.folder))
        users: dict[str, set[str]] = {}
        blobs: dict[str, list[str]] = {}
        for slot, name in index.read("select slot, name from blobs join traces using (slot)"):
            users.setdefault(name, set()).add(slot)
            blobs.setdefault(slot, []).append(name)
        rows = index.read(f"""select slot, key, ifnull(length(body) + length(outputs), 0),
            slot in (select last from shown union select success from shown where success not null),
            ifnull(instr(body, '"{PARAMETERISED}":true'), 0) > 0 from traces order by used""")
        total = sum(sizes[name].st_size for name in users if name in sizes)
        total += sum(row[2] for row in rows)
        per_key = Counter((key, kind) for _, key, _, _, kind in rows)
        statements: list[Statement] = []
        if everything or index.read("select 1 from memo limit 1 offset ?", [_MOST_MEMOS]):
            statements.append(("delete from memo where key != ?", [SALT]))
        freed = set()
        surplus = set() if keep_superseded is None else self._superseded(keep_superseded)
        for slot, key, length, is_shown, kind in rows:
            fits = total <= self.cap_bytes and per_key[key, kind] <= TRACES_PER_KEY[bool(kind)]
            if is_shown or (fits and slot not in surplus):
                continue
            per_key[key, kind] -= 1
            total -= length
            statements += [(f"delete from {t} where slot = ?", [slot]) for t in ("traces", "blobs")]
            for name in blobs.get(slot, ()):
                users[name].discard(slot)
                if not users[name] and name in sizes:
                    total -= sizes[name].st_size
                    freed.add(name)
        if statements and not index.write(statements):
            return
        if statements or everything:
            index.read("pragma incremental_vacuum")
            index.read("pragma wal_checkpoint(truncate)")
        old = time.time() - _YOUNG_SECONDS
        for name, status in sizes.items():
            if not users.get(name) and (everything or name in freed or status.st_mtime < old):
                with suppress(OSError):
                    os.unlink(self.blobs.folder / name)

    def _superseded(self, keep: int) -> set[str]:
        query = """select slot from (
            select slot, row_number() over (
                partition by json_extract(body, '$.cell') order by used desc) as age
            from traces where json_valid(body) and json_extract(body, '$.source') != ''
            and slot not in (select last from shown union select ifnull(success, '') from shown)
        ) where age > ?"""
        return {slot for (slot,) in self.index.read(query, [keep])}

    def close(self) -> None:
        self.index.close()


def _insertion(trace: Trace) -> Iterator[Statement]:
    body, outputs = trace.encode(), trace.outputs_json
    row = [trace.input_key, trace.key, time.time(), _checksum(body, outputs), body, outputs]
    yield "insert or replace into traces values (?, ?, ?, ?, ?, ?)", row
    yield "delete from blobs where slot = ?", [trace.input_key]
    for name in trace.blobs:
        yield "insert into blobs values (?, ?)", [trace.input_key, name]


def _checksum(body: str, outputs: str) -> str:
    return hash_bytes(body.encode(), outputs.encode())


def _decode(checksum: str, body: str, outputs: str) -> Trace | None:
    try:
        if checksum == _checksum(body, outputs):
            return Trace.decode(json.loads(body), outputs)
    except (ValueError, TypeError, AttributeError):
        pass
    return None


def _files_in(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):
        if not folder.is_symlink():
            for entry in os.scandir(folder):
                with suppress(OSError):
                    if entry.is_file(follow_symlinks=False):
                        yield entry.name, entry.stat()
