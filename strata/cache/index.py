"""The SQLite file. It is only a cache: trouble with it is a miss, never an error."""

from __future__ import annotations

import logging
import os
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from strata.notebook import files
from strata.notebook.errors import NotebookError

FORMAT = 1
FOLDER = "artifacts"
FILE = f"index-{FORMAT}.sqlite"  # So releases with different formats never share a file.
_MAPPED_SINCE_BYTES = 1 << 24  # More than one statement can have added to the mapping.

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


class Index:
    """Opens the file when it is first needed, and creates it only to write."""

    def __init__(self, notebook: Path) -> None:
        self._notebook = notebook
        self.path = notebook / files.RUNTIME / FOLDER / FILE
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._version: object = None
        self._shared = f"{self.path}-shm"
        self._mapped = 0, 0  # That file's inode and size.

    def read(self, query: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            connection = self._connect(create=False)
            return connection.execute(query, parameters).fetchall() if connection else []
        except _TROUBLE as error:
            self._recover(error)
            return []

    def write(self, statements: Iterable[Statement]) -> bool:
        """All of them or none."""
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
        if self._inode != self._inode_now():
            self.close()
        rows = self.read("pragma data_version")
        before, self._version = self._version, (self._inode, rows)
        return before is not None and before != self._version

    def close(self) -> None:
        if self._connection:
            self._mend_shared_memory()
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = self._inode = None
        self._mapped = 0, 0

    def _mend_shared_memory(self) -> bool:
        """Whether the file that SQLite maps was cut short, which would end us with SIGBUS."""
        with suppress(OSError):
            status, (inode, size) = os.lstat(self._shared), self._mapped
            if status.st_ino == inode and status.st_size < size:
                os.truncate(self._shared, size + _MAPPED_SINCE_BYTES)
                return True
            self._mapped = status.st_ino, status.st_size
        return False

    def _inode_now(self) -> int | None:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def _connect(self, create: bool) -> sqlite3.Connection | None:
        if self._connection and self._mend_shared_memory():
            self._discard()
        if self._connection is None and (create or self._inode_now() is not None):
            files.make_runtime_folder(self._notebook, FOLDER)
            path = files.runtime_path(self._notebook, f"{FOLDER}/{FILE}")
            self._connection = connection = sqlite3.connect(
                path, timeout=10, isolation_level=None, check_same_thread=False
            )
            # Waiting for the disk would stall the server, and a torn entry fails its checksum.
            connection.execute("pragma synchronous = off")
            if connection.execute("pragma user_version").fetchone()[0] != FORMAT:
                connection.executescript(_SCHEMA)
            self._inode = self._inode_now()
            self._mend_shared_memory()
            if create:  # Our own doing.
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
