"""The SQLite file in which a store keeps its traces."""

from __future__ import annotations

import logging
import os
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from strata.notebook import files, locations
from strata.notebook.errors import NotebookError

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
_warned: set[Path] = set()  # The indexes whose trouble has been logged, until they work again.


class Index:
    """The store's SQLite file. It is only a cache, so trouble with it is a miss, never an error.

    The file is opened when it is first needed, and created only by a write. On a read-only or full
    disk it can still be read.
    """

    def __init__(self, notebook: Path) -> None:
        self._notebook = notebook
        self.path = locations.state_folder(notebook) / FOLDER / FILE
        self.lock_seconds = 10.0  # How long a statement waits for another program's lock.
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._version: object = None
        self._frozen_at: object = None  # The file's `_signature`, if it is open only for reading.
        self._shm_path = f"{self.path}-shm"
        self._mapped = 0, 0  # The inode and size of the shared-memory file.

    def read(self, query: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            connection = self._connect(create=False)
            return connection.execute(query, parameters).fetchall() if connection else []
        except _TROUBLE as error:
            self._recover(error)
            return []

    def read_together(self, queries: Sequence[str]) -> list[list[Any]] | None:
        """The rows of each query at one moment, or None if the file cannot be read."""
        try:
            if (connection := self._connect(create=False)) is None:
                return None
            with connection:
                connection.execute("begin")
                return [connection.execute(query).fetchall() for query in queries]
        except _TROUBLE as error:
            self._recover(error)
            return None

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
        _warned.discard(self.path)
        return True

    def shrink(self) -> None:
        """Give the space of deleted rows back to the disk."""
        try:
            if connection := self._connect(create=False):
                # The vacuum frees a page at each step, and `execute` may take only the first.
                connection.executescript(
                    "pragma incremental_vacuum; pragma wal_checkpoint(truncate);"
                )
        except _TROUBLE as error:
            self._recover(error)

    def changed_elsewhere(self) -> bool:
        """Whether another process has written, replaced or deleted the file since the last call."""
        if self._inode != files.inode_of(self.path):
            self.close()
        rows = self.read("pragma data_version")
        before, self._version = self._version, (self._inode, self._frozen_at or rows)
        return before is not None and before != self._version

    def close(self) -> None:
        if self._connection:
            self._repair_shared_memory()
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = self._inode = self._frozen_at = None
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
            self.discard()
        if self._frozen_at and (create or self._frozen_at != self._signature()):
            self.close()
        if self._connection is None and (create or files.inode_of(self.path) is not None):
            path = locations.runtime_path(self._notebook, f"{FOLDER}/{FILE}")
            try:
                self._open(path, create)
            except (sqlite3.OperationalError, OSError) as error:
                if create or _is_damage(error) or not self._open_frozen(path):
                    raise
        return self._connection

    def _open(self, path: Path, create: bool) -> None:
        locations.make_runtime_folder(self._notebook, FOLDER)
        self._connection = connection = sqlite3.connect(
            path, timeout=self.lock_seconds, isolation_level=None, check_same_thread=False
        )
        # Waiting for the disk would stall the server, and a torn entry fails its checksum.
        connection.execute("pragma synchronous = off")
        # The system caches the file anyway. By default each session would come to hold 2 MB of it.
        connection.execute("pragma cache_size = -64")
        # Some builds overwrite what is deleted, which takes as much free space as it frees.
        connection.execute("pragma secure_delete = fast")
        if connection.execute("pragma user_version").fetchone()[0] != FORMAT:
            connection.executescript(_SCHEMA)
        self._inode = files.inode_of(self.path)
        self._repair_shared_memory()
        if create:  # Creating the file is not a change made elsewhere.
            self._version = (self._inode, connection.execute("pragma data_version").fetchall())

    def _open_frozen(self, path: Path) -> bool:
        """Open it without the files that SQLite makes beside it, unless its log holds changes."""
        self.close()
        if (signature := self._signature()) is None:
            return False
        self._connection = sqlite3.connect(
            f"{path.as_uri()}?immutable=1", uri=True, isolation_level=None, check_same_thread=False
        )
        self._inode, self._frozen_at = files.inode_of(self.path), signature
        return True

    def _signature(self) -> object:
        """It changes with any write. None if the file alone is not the whole index."""
        with suppress(FileNotFoundError):
            if os.stat(f"{self.path}-wal").st_size:
                return None
        status = os.stat(self.path)
        return (status.st_mtime_ns, status.st_size) if status.st_size else None

    def _recover(self, error: Exception) -> None:
        was_frozen = self._frozen_at is not None  # With no locks, a write can look like damage.
        self.close()
        is_damage = _is_damage(error)
        if self.path not in _warned:
            _warned.add(self.path)
            # The error's own text may quote what a cell printed.
            reason = "it is damaged" if is_damage else error
            log.warning("The result store cannot be used: %s", reason)
        if is_damage and not was_frozen:
            self.discard()

    def discard(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm"):
            with suppress(OSError):
                os.unlink(f"{self.path}{suffix}")


def _is_damage(error: Exception) -> bool:
    name = getattr(error, "sqlite_errorname", "")
    is_garbled = isinstance(error, sqlite3.OperationalError | UnicodeDecodeError)
    is_garbled &= name in ("", "SQLITE_ERROR")
    return is_garbled or name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
